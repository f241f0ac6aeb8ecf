import math
from dataclasses import replace

import numpy as np
import pytest

from pdctl.bench.loadgen.generator import Sending
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.workloads import sizing
from pdctl.bench.workloads.presets import LONG_PROMPTS, STREAMS, parse_span
from pdctl.bench.workloads.sizing import Options, Sizer
from pdctl.bench.workloads.workload import Workload, arrival_times
from pdctl.errors import BadInputError
from pdctl.topology.workload import PRESETS, Span
from tests.proxy.mock_engine import MODEL

CORE = Costs(1 / 450, 0.04, 0.008, 16)
CRAWLING = Costs(1 / 20, 0.5, 0.1, 4)
GPU = Costs(1 / 30_000, 0.008, 0.0001, 64)


@pytest.fixture
def load(monkeypatch):
    def make(costs=None, limit=4096, **options):
        monkeypatch.setattr(sizing, "measure_costs", lambda *_: costs or pytest.fail("probed needlessly"))
        return Sizer(BenchServer("", MODEL, max_model_len=limit), Options(**options)).load()

    return make


@pytest.mark.parametrize("costs", [CORE, CRAWLING, GPU])
def test_the_default_run_takes_about_a_minute_and_does_not_overload(load, costs):
    made = load(costs)
    assert 30 < max(request.at + costs.latency(request) for request in made.requests) < 70
    assert 0.5 < made.rate / costs.capacity(made.workload.typical) < 0.7


def test_flags_mean_what_they_do_in_vllm(load):
    made = load(num_prompts=500, input_len=Span(100, 100), range_ratio=0.5, prefix_len=10)
    lengths = [request.input_len for request in made.requests]
    assert (made.rate, made.requests[-1].at, min(lengths), max(lengths)) == (math.inf, 0, 60, 160)
    assert len(load(request_rate=2, duration=10).requests) == 20
    assert load(GPU, sending=Sending(max_concurrency=4)).rate == math.inf


def test_the_seed_decides_lengths_and_arrivals(load):
    first, again, other = (load(request_rate=1, seed=seed).requests for seed in (1, 1, 2))
    assert first == again
    assert [request.at for request in first] != [request.at for request in other]


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_gaps_have_the_rate_and_the_spread_asked_for(burstiness, variation):
    gaps = np.diff(arrival_times(20_000, 4, burstiness, 0))
    assert gaps.mean() == pytest.approx(0.25)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.06)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_fit_a_short_model(load, preset):
    made = load(CORE, limit=1024, preset=preset, num_prompts=100)
    assert max(request.input_len + request.output_len for request in made.requests) <= 1024


def test_lengths_that_the_user_gave_are_refused_rather_than_changed(load):
    with pytest.raises(BadInputError, match="exceed the model's 4096"):
        load(input_len=Span(4000, 4000), num_prompts=1)
    for text in ("0", "9-3", "1e3", "99999999", ""):
        with pytest.raises(BadInputError):
            parse_span(text)


@pytest.mark.parametrize("costs", [CORE, GPU])
def test_long_prompts_arrive_while_the_streams_run(load, costs):
    made = load(costs, preset="disturbed", duration=20)
    stream, _, *long_prompts = made.requests[:5]
    assert [request.group for request in made.requests[:5]] == [STREAMS] * 2 + [LONG_PROMPTS] * 3
    assert len(made.requests) % 5 == 0
    assert 0 < long_prompts[0].at < long_prompts[-1].at < stream.output_len * costs.step_with(2)


def test_traces_scale_and_are_cut_to_fit(load):
    first = BenchRequest(1000, 100, prefix=((7, 512),))
    trace = Workload("t", (first, BenchRequest(10_000, 10, at=4), BenchRequest(10, 10, at=40)), "trace")

    made = load(dataset=trace, length_scale=0.5, time_scale=0.25)

    assert made.requests[:2] == (BenchRequest(500, 50, prefix=((7, 256),)), BenchRequest(4091, 5, at=1))
    assert "1 of 3 requests exceed" in made.workload.notes[0]
    assert len(load(dataset=trace, duration=5).requests) == 2
    assert [request.at for request in load(dataset=trace, request_rate=2).requests] == [0, 0.1, 1]
    bunched = Workload("t", (first,) * 3, "trace")
    assert load(dataset=bunched, request_rate=2).requests[-1].at == pytest.approx(1)


def test_prompts_are_sent_once_unless_more_are_asked_for(load):
    prompt = BenchRequest(5, 5, text="hello")
    prompts = Workload("p", (prompt, replace(prompt, input_len=9000)), "prompts")
    assert load(GPU, dataset=prompts).requests == (prompt,)
    assert load(dataset=prompts, num_prompts=3).requests == (prompt,) * 3
