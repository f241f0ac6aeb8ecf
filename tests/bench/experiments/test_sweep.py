import math
from time import perf_counter

import pytest

from pdctl.bench.experiments import sweep as sweeping
from pdctl.bench.experiments.run import measure
from pdctl.bench.experiments.sweep import check_sweepable, find_max_rate, sweep
from pdctl.bench.loadgen.generator import Sending
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.result import Run
from pdctl.bench.workloads.presets import Span
from pdctl.bench.workloads.sizing import Options
from pdctl.errors import BadInputError
from tests.proxy.mock_engine import MODEL, timed_engine

RUN = Run(completed=1, duration=1, request_throughput=1, output_throughput=1)


def up_to(limit):
    return lambda rate: RUN.model_copy(update={"attainment": 0.9 if rate <= limit else 0.89})


@pytest.mark.parametrize("limit", [0.1, 0.9, 1, 7, 30])
def test_the_limit_is_bracketed_from_either_side(limit):
    found = find_max_rate(up_to(limit), start=1)
    assert found.passed <= limit < found.failed <= 1.05 * found.passed


def test_impossible_targets_end_at_the_floor():
    found = find_max_rate(up_to(0), start=1, floor=0.3)
    assert (found.passed, found.failed) == (None, 0.25)
    assert found.verdict.startswith("At no rate")


def test_a_run_that_was_cut_short_decides_nothing():
    found = find_max_rate(lambda rate: up_to(9)(rate).model_copy(update={"interrupted": rate > 1}), start=1)
    assert (found.passed, len(found.runs), found.interrupted) == (1, 2, True)


@pytest.mark.parametrize("options", [Options(), Options(targets={"ttft": 1}, sending=Sending(4))])
def test_a_sweep_needs_targets_and_an_open_loop(options):
    with pytest.raises(BadInputError):
        check_sweepable(options)


@pytest.mark.slow
def test_the_sweep_finds_a_rate_and_none_above_a_servers_capacity(monkeypatch):
    """At 200 a second, the last of 200 prompts waits 3 s. At 50, the server keeps up."""
    monkeypatch.setattr(sweeping, "MAX_STEPS", 4)
    monkeypatch.setattr(sweeping, "_patience", lambda *_: 60)
    lengths = {"input_len": Span(100, 100), "output_len": Span(2, 2)}
    options = Options(**lengths, targets={"ttft": 700}, duration=1, request_rate=200, burstiness=math.inf)
    with timed_engine(prefill_per_token=2e-4) as engine:  # 50 requests a second
        report = sweep(BenchServer(engine.url, MODEL), options)
    assert 25 <= report.max_rate < 100
    assert report.runs[0].attainment < 0.5 < report.runs[0].completed


@pytest.mark.slow
def test_the_backlog_of_one_step_is_waited_out_before_the_next(monkeypatch):
    """The mock computes prompts whose client has left."""
    monkeypatch.setattr(sweeping, "MAX_STEPS", 2)
    monkeypatch.setattr(sweeping, "_patience", lambda *_: 0)
    backlogs = []

    def measure_when_idle(*arguments):
        backlogs.append(engine.busy_until - perf_counter())
        return measure(*arguments)

    monkeypatch.setattr(sweeping, "measure", measure_when_idle)
    lengths = {"input_len": Span(100, 100), "output_len": Span(1, 1)}
    with timed_engine(prefill_per_token=2e-4) as engine:
        options = Options(**lengths, targets={"ttft": 1}, num_prompts=30, request_rate=200)
        sweep(BenchServer(engine.url, MODEL), options)
    assert len(backlogs) == 2
    assert max(backlogs) < 0.002
