import pytest

from pdctl.bench.experiments import sweep as sweeping
from pdctl.bench.experiments.compare import Comparison
from pdctl.bench.experiments.run import bench
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.progress import QUIET
from pdctl.bench.report.page import render_page
from pdctl.bench.report.tables import tables_of
from pdctl.bench.result import Report
from pdctl.bench.workloads.presets import Span
from pdctl.bench.workloads.sizing import Options
from tests.bench.builders import MockTestbed
from tests.plan.builders import SMOL, machine, topology
from tests.proxy.mock_engine import MODEL, timed_engine


def chats(**options):
    return Options("multi-turn", **{"turns": Span(3, 3), "think_time": 0, "length_scale": 0.2, **options})


def test_a_repeat_gains_nothing_from_the_cache_but_a_later_turn_does():
    options = Options("agent", turns=Span(3, 3), think_time=0, length_scale=0.1, num_prompts=6, num_warmups=0)
    with timed_engine(counts_tokens=True) as engine:
        first, second = (bench(BenchServer(engine.url, MODEL), options) for _ in range(2))
    assert first.prompt_tokens == second.prompt_tokens
    assert first.prompt_tokens.cached + first.prompt_tokens.computed == first.total_input_tokens
    assert first.prompt_tokens.share("cached") > 0.4

    report = Report(kind="run", runs=[first])
    assert report.to_json()["prompt_tokens"]["cached"] == first.prompt_tokens.cached
    titles = ["first turns, ms", "later turns, ms", "Prompt tokens"]
    assert [table.header[0] for table in tables_of(report)][2:] == titles
    page = render_page(report)
    assert all(text in page for text in [*titles, f"<td>{first.prompt_tokens.computed:,}</td>"])

    (table,) = tables_of(Report(kind="compare", runs=[first, second]))
    assert ["tokens computed", f"{first.prompt_tokens.computed:,} ±0"] in table.rows


def test_turns_that_a_failure_cut_off_miss_the_targets():
    with timed_engine(faults={0: 500}) as engine:
        options = chats(num_prompts=6, num_warmups=0, targets={"ttft": 60_000})
        run = bench(BenchServer(engine.url, MODEL), options)
    assert (run.completed, run.failed, run.attainment) == (3, 3, 0.5)
    assert ["failed later turns", "2"] in tables_of(Report(kind="run", runs=[run]))[0].rows


def test_a_run_shorter_than_its_conversations_says_so():
    with timed_engine() as engine:
        run = bench(BenchServer(engine.url, MODEL), chats(num_prompts=6, request_rate=1000, think_time=0.05))
    assert any("never came at the full rate" in warning for warning in run.warnings)


def test_rivals_get_the_same_turns():
    testbed = MockTestbed(machine(cores=2), SMOL)
    report = Comparison(
        topology(SMOL), chats(num_prompts=6, targets={"itl": 60_000}), testbed, 2, QUIET
    ).run()
    assert [run.completed for run in report.runs] == [6] * 6
    for one_round in (report.runs[:3], report.runs[3:]):
        assert len({tuple(run.input_lens) for run in one_round}) == 1
        assert len({run.label for run in one_round}) == 3
    assert "later turns: TTFT p90, ms" in [row[0] for row in tables_of(report)[0].rows]


@pytest.mark.slow
def test_a_sweeps_step_outlasts_its_conversations_and_waits_for_their_last_turns(monkeypatch):
    monkeypatch.setattr(sweeping, "MAX_STEPS", 1)
    monkeypatch.setattr(sweeping, "_patience", lambda *_: 1)
    options = chats(think_time=0.6, duration=0.01, request_rate=10, targets={"ttft": 60_000})
    with timed_engine(counts_tokens=True) as engine:
        report = sweeping.sweep(BenchServer(engine.url, MODEL), options)
    (run,) = report.runs
    assert (run.completed >= 23, run.failed, report.max_rate) == (True, 0, 10)
    turns = ["first turns: TTFT p90", "later turns: TTFT p90"]
    assert tables_of(report)[1].header[1:] == [*turns, "cached", "loaded", "computed"]
