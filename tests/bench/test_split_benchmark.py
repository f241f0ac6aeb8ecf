"""The measurements of benchmarks/split, on a server whose prompts wait for one another."""

from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.split import lineup, rate, turns
from benchmarks.split.__main__ import main
from benchmarks.split.conversations import Conversations
from benchmarks.split.report import render
from benchmarks.split.results import FILE, BestRate, Results
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.result import Run
from pdctl.errors import PdctlError
from pdctl.runtime.client import running_statuses
from tests.proxy.mock_engine import MODEL, timed_engine
from tests.standin.environment import make_engine, make_model

SIZES = turns.FULL_SIZE.scaled(0.1)


def test_a_wait_behind_the_long_prompt_is_in_the_first_token():
    with timed_engine(gap=0.01, prefill_per_token=0.003) as engine:
        found = turns.behind_long_prompt(BenchServer(engine.url, MODEL), ["a b"], SIZES, delay=0)
    assert found.first_token > 0.5 > found.median_gap
    assert found.longest_gap >= found.median_gap


def test_a_request_sent_after_the_long_prompt_ended_is_no_sample():
    with timed_engine(gap=0.01) as engine:
        assert turns.behind_long_prompt(BenchServer(engine.url, MODEL), ["a b"], SIZES, delay=0.5) is None


def test_a_stream_that_ends_early_stops_the_benchmark():
    with timed_engine(prefill_per_token=0.001) as engine, pytest.raises(PdctlError, match="too short"):
        turns.behind_long_prompt(BenchServer(engine.url, MODEL), ["a b"], replace(SIZES, stream=2), delay=0)


def test_a_chats_computed_tokens_leave_out_the_cached_ones():
    with timed_engine(counts_tokens=True) as engine:
        tokens = turns.chat_tokens(BenchServer(engine.url, MODEL), [turns.words(80), turns.words(6)], 4)
    assert (tokens.cached, tokens.computed) == (80, 81 + 11)


def test_the_table_has_the_median_and_the_worst_ratio_and_no_figure_that_was_not_measured():
    section = Conversations()
    section.figures |= {"behind follow-up": [2, 4, 9], "idle follow-up": [1, 2, 3]}
    follow_up, *others = section.table().splitlines()[2:]
    assert "| 3 | 2.00× | 4.50× |" in follow_up
    assert all("not measured" in row for row in others)


def test_a_longest_gap_is_held_against_the_median_of_its_own_stream():
    section = Conversations()
    section.figures |= {"longest gap follow-up": [2, 3, 20], "median gap follow-up": [1, 1, 10]}
    assert "| 2.00× | 3.00× |" in section.table()


def test_the_gaps_that_count_are_those_beside_the_long_prompt():
    ends = [-9, -4, -1, 1, 4, 6, 10, 11, 12, 13]
    found = turns.Disturbance(5, list(pairwise(ends)))
    assert (found.median_gap, found.longest_gap) == (2, 4)


def search(limits, steps=100):
    """Each set-up passes up to its limit."""
    tried = []

    def run_at(setup, at):
        if len(tried) == steps:
            return None
        tried.append((setup, at))
        speeds = {"duration": 1, "request_throughput": 1, "output_throughput": 1}
        return Run(completed=1, attainment=float(at <= limits[setup]), **speeds)

    side = rate.Side("split", list(limits))
    list(rate.search([side], 1, run_at))
    return side.best, tried


def test_a_side_has_the_rate_of_its_best_set_up_and_drops_a_beaten_one():
    best, tried = search({"first": 1.1, "second": 2.2})
    assert best.setup == "second"
    assert best.passed <= 2.2 < best.failed <= 1.05 * best.passed
    assert [at for setup, at in tried if setup == "first"] == [1, 1.4]


def test_a_rate_has_not_failed_until_the_whole_side_has_tried_it():
    assert search({"first": 1.1, "second": 2.2}, steps=2)[0] == BestRate(setup="first", passed=1, failed=None)


def test_each_goal_is_judged_against_its_own_rival_and_only_if_measured():
    figures = {"prompt lending": [4, 4.2, 9], "prompt one": [4], "prompt small": [1], "chats lending": [1]}
    figures |= {"longest gap lending": [0.15], "longest gap small": [0.3], "longest gap one": [4]}
    rates = {
        "split": BestRate(setup="paced", passed=0.7, failed=0.8),
        "unsplit": BestRate(setup="replicas", passed=0.5, failed=None),
    }
    goals = render(Results(conditions="", figures=figures, rates=rates)).split("\n\n")[2].splitlines()[2:]
    assert [row.split(" | ", 2)[2] for row in goals] == [
        "one engine | 1.05× | at most 1.1× | yes |",
        "one engine, 64-token steps | 2.00× lower | 2.5× lower | no |",
        "two replicas, 32-token steps | 1.40× | at least 1.3× | undecided |",
    ]


@pytest.fixture
def on_the_standin(tmp_path, monkeypatch, request):
    """It lends only with Intel's OpenMP, which it takes from the real engine."""
    real = request.getfixturevalue("engine_python") if "engine" in request.keywords else None
    monkeypatch.setenv("PDCTL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(lineup, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(lineup, "IDLE_SECONDS", 0.1)
    model = make_model(tmp_path / "model", max_position_embeddings=4096)
    settings = [f"engine.env.STANDIN_FAULTS={tmp_path}", "engine.env.OMP_WAIT_POLICY=passive"]
    yield [
        *("--python", make_engine(tmp_path / "engine", real), "--model", model),
        *("--out", str(tmp_path / "out"), "--picture", str(tmp_path / "picture.png")),
        *(f"--set={setting}" for setting in settings),
    ]
    assert running_statuses() == []


@pytest.mark.long
@pytest.mark.engine
def test_one_run_measures_every_goal_and_can_be_drawn_again(on_the_standin, tmp_path, capsys):
    assert main([*on_the_standin, "--rounds", "2", "--goodput", "ttft:60000", "itl:60000"]) == 0
    tables = capsys.readouterr().out
    assert tables == (tmp_path / "out/tables.md").read_text()
    assert sum(line.endswith(("| yes |", "| no |", "| undecided |")) for line in tables.splitlines()) == 7

    again = tmp_path / "again.png"
    assert main(["--redraw", str(tmp_path / "out"), "--picture", str(again)]) == 0
    assert capsys.readouterr().out == tables
    assert again.read_bytes() == (tmp_path / "picture.png").read_bytes()


@pytest.mark.slow
def test_a_run_goes_on_after_a_failure_and_keeps_its_figures_when_cut(on_the_standin, tmp_path, monkeypatch):
    def fail(_):
        raise PdctlError("no answer")

    def cut(_):
        assert "chats one" in Results.model_validate_json((tmp_path / "out" / FILE).read_text()).figures
        raise KeyboardInterrupt

    monkeypatch.setitem(lineup.PROBES, "stream", fail)
    monkeypatch.setitem(lineup.PROBES, "burst", cut)
    assert main([*on_the_standin, "--setups", "one", "--rows", "stream", "chats", "burst"]) == 1
    tables = (tmp_path / "out/tables.md").read_text()
    assert "| eight short chats at once, s |" in tables
    assert "`stream` failed on [one engine]: no answer" in tables
    assert "interrupted" in tables
    assert not (tmp_path / "picture.png").exists()
