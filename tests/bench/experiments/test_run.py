"""Whole runs against a mock engine. Times are only bounded from below, which no load can break."""

import pytest

from pdctl.bench.experiments.run import bench
from pdctl.bench.loadgen.connect import connect
from pdctl.bench.workloads.presets import Span
from pdctl.bench.workloads.sizing import Options
from tests.proxy.mock_engine import timed_engine

SMALL = {"input_len": Span(50, 50), "output_len": Span(4, 4)}


def test_a_run_leaves_out_its_warm_up():
    with timed_engine(ttft=0.03, gap=0.01) as engine:
        run = bench(connect(engine.url), Options(**SMALL, num_prompts=5, num_warmups=3))
    assert len(engine.bodies) == 1 + 3 + 5
    assert (run.completed, run.total_input_tokens, run.total_output_tokens) == (5, 250, 20)
    assert min(run.ttfts) > 0.028
    assert min(run.latencies) > 0.058


@pytest.mark.parametrize("paths", [("/v1/completions",), ("/v1/chat/completions",)])
def test_lengths_are_exact_on_a_server_that_takes_only_text(paths):
    with timed_engine(strict=True, paths=paths) as engine:
        run = bench(connect(engine.url), Options(**SMALL, num_prompts=3))
    assert run.input_lens == [50] * 3


def test_no_two_prompts_start_alike_even_under_one_seed():
    with timed_engine() as engine:
        for _ in range(2):
            bench(connect(engine.url), Options(**SMALL, num_prompts=10))
    assert len({tuple(body["prompt"][:8]) for body in engine.bodies}) == len(engine.bodies)
