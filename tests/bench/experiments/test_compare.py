import math
from contextlib import contextmanager
from dataclasses import replace

import pytest

from pdctl.bench.experiments import lineup
from pdctl.bench.experiments.compare import ONE_ENGINE, REPLICAS, Comparison, three_ways
from pdctl.bench.experiments.layouts import Layouts, hardware
from pdctl.bench.experiments.verdict import SPLIT, TOO_CLOSE
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.progress import QUIET
from pdctl.bench.workloads.presets import Span
from pdctl.bench.workloads.sizing import Options
from pdctl.errors import BadInputError, PdctlError
from tests.bench.builders import MACHINES, MockTestbed, outcome, run_of
from tests.plan.builders import MISTRAL, SMOL, cards, machine, topology

OPTIONS = Options(input_len=Span(10, 90), output_len=Span(2, 2), num_prompts=3, targets={"itl": 60_000})


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(lineup, "PAUSE_SECONDS", 0)


def compare(topology, options, testbed, repeats):
    return Comparison(topology, options, testbed, repeats, QUIET).run()


@pytest.mark.parametrize(
    ("host", "settings", "shapes"),
    [
        (machine(cores=2), {}, [[1, 1], [1, 1], [1]]),
        (machine(sockets=2, cores=32, smt=2), {}, [[1, 1], [1, 1], [2]]),
        (
            machine(sockets=2, nodes=2),
            {"prefill": {"numa": [0]}, "decode": {"numa": [1]}},
            [[1, 1], [1, 1], [2]],
        ),
        (
            machine(cores=32, devices=cards("cuda", *[0] * 8)),
            {
                "platform": "cuda",
                "prefill": {"devices": [4]},
                "decode": {"devices": [5, 6, 7], "replicas": 3},
            },
            [[1] * 4, [1] * 4, [4]],
        ),
    ],
)
def test_all_three_ways_use_the_split_plans_hardware(host, settings, shapes):
    testbed = MockTestbed(host)
    ways, warnings = three_ways(topology(MISTRAL, **settings), testbed)
    plans = [testbed.plan(way) for way in ways.values()]
    assert [[instance.tensor_parallel for instance in plan.instances] for plan in plans] == shapes
    assert len({hardware(plan) for plan in plans}) == 1
    assert not warnings


@pytest.mark.parametrize(
    ("role", "rivals"),
    [
        ({"data_parallel": 4}, ["2 unsplit, 8 devices, DP 4", "1 unsplit, 8 devices, DP 8"]),
        (
            {"args": {"data-parallel-size": 2, "tensor-parallel": 2}},
            ["2 unsplit, 8 devices, TP 2, DP 2", "1 unsplit, 8 devices, TP 2, DP 4"],
        ),
        ({"args": {"tensor-parallel-size": 2}}, ["4 unsplit, 8 devices, TP 2", "1 unsplit, 8 devices, TP 8"]),
    ],
)
def test_rivals_follow_the_splits_parallelism_however_it_is_written(role, rivals):
    testbed = MockTestbed(MACHINES["cuda"])
    ways, warnings = three_ways(topology(MISTRAL, platform="cuda", prefill=role, decode=role), testbed)
    assert [Layouts(ways[label], testbed).own.name for label in (REPLICAS, ONE_ENGINE)] == rivals
    assert not warnings


def test_a_way_that_the_model_forbids_is_explained():
    testbed = MockTestbed(machine(devices=cards("cuda", 0, 0)), SMOL)  # 9 heads can't be halved
    ways, (warning,) = three_ways(topology(SMOL, platform="cuda"), testbed)
    assert list(ways) == [SPLIT, REPLICAS]
    assert ONE_ENGINE in warning


def test_unsplit_engines_do_not_inherit_one_roles_tuning():
    roles = {"prefill": {"args": {"seed": 1}}, "decode": {"args": {"see": 1, "max-num-seqs": 2}}}
    ways, _ = three_ways(topology(MISTRAL, **roles), MockTestbed(machine(gib=256)))
    assert ways[REPLICAS].unified.args == {"seed": 1}
    with pytest.raises(BadInputError, match="not split"):
        three_ways(ways[REPLICAS], MockTestbed(machine()))


@pytest.mark.slow
@pytest.mark.parametrize(("room", "starts"), [(3, 3), (1, 8)])
def test_the_ways_take_turns_at_the_same_requests_whether_or_not_they_fit_together(room, starts):
    testbed = MockTestbed(machine(gib=256), room=room)
    report = compare(topology(MISTRAL), OPTIONS, testbed, repeats=2)
    order = [SPLIT, REPLICAS, ONE_ENGINE]
    assert [run.label for run in report.runs] == order + order[::-1]
    lengths = [tuple(run.input_lens) for run in report.runs]
    assert len(set(lengths[:3])) == len(set(lengths[3:])) == 1 < len(set(lengths))
    assert (len(testbed.ways), testbed.up) == (starts, 0)
    assert len({way.name for way in testbed.ways}) == room
    assert "unified:" in report.topologies[REPLICAS] and "scheduler-cls" not in report.topologies[REPLICAS]
    assert report.ratios[REPLICAS]["median first token"].rounds == 2


def test_rivals_draft_as_decode_does():
    drafts = {"speculative-config": {"method": "ngram", "num_speculative_tokens": 3}}
    split = topology(MISTRAL, decode={"args": drafts}, platform="cuda")
    ways, _ = three_ways(split, MockTestbed(MACHINES["cuda"]))
    assert ways[REPLICAS].unified.args == ways[ONE_ENGINE].unified.args == drafts


def test_rivals_have_the_splits_dtype_where_alone_they_would_take_another():
    testbed = MockTestbed(machine(gib=48, flags=("avx2",)))
    ways, _ = three_ways(topology(MISTRAL), testbed)
    assert testbed.plan(topology(MISTRAL, unified={})).dtype == "float32"
    assert {testbed.plan(way).dtype for way in ways.values()} == {"bfloat16"}


def test_replicas_do_not_lend():
    testbed = MockTestbed(machine(gib=256))
    ways, _ = three_ways(topology(MISTRAL, lending={"mode": "always", "token_gap": 0.2}), testbed)
    plans = {label: testbed.plan(way) for label, way in ways.items()}
    assert [label for label, plan in plans.items() if plan.instances[0].borrow_cpus] == [SPLIT]
    assert not plans[REPLICAS].warnings


@pytest.fixture
def simulated(monkeypatch):
    """Small steps are as smooth as the split, and give a first token sooner. It sustains half the rate."""

    def measure(server, load, label, *_):
        tokens = testbed.step_tokens()
        ttft, gap = (1 + 50 / tokens, 0.007 + 0.003 * tokens) if tokens else (4, 0.2)
        ttft += testbed.ways[-1].unified.replicas - 1 if tokens else 0
        streams = [outcome(0, ttft, [gap, *[0.01] * 30])] * 10
        grew = (10 if tokens else 20) < load.rate < math.inf
        known = {"targets": load.options.targets, "request_rate": min(1e9, load.rate), "queue_grew": grew}
        return run_of(*streams, label=label, **known)

    monkeypatch.setattr("pdctl.bench.experiments.compare.measure", measure)
    monkeypatch.setattr("pdctl.bench.experiments.compare.warm_up", lambda *_: None)
    for module in ("experiments.compare", "workloads.sizing"):
        monkeypatch.setattr(f"pdctl.bench.{module}.measure_costs", lambda *_: Costs(0.002, 0.008, 0, 1))
    testbed = MockTestbed(machine(gib=256))
    return testbed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "version", "wanted"),
    [({"itl": 201}, "0.32.0", "your targets"), ({}, "0.11.0", "a token gap of 200 ms")],
)
def test_one_engine_is_tuned_to_the_token_gap_and_judged(simulated, targets, version, wanted):
    simulated.vllm_version = version
    report = compare(topology(MISTRAL), replace(OPTIONS, targets=targets), simulated, 3)

    assert report.winner == "one engine with 64-token steps"
    assert len(report.by_label()[report.winner]) == 3
    assert report.verdict.endswith(f"Those steps were tuned to {wanted}.")
    assert "max-num-batched-tokens: 64" in report.topologies[report.winner]
    assert any("scheduler-cls" in way.unified.args for way in simulated.ways if way.unified) == bool(targets)


@pytest.mark.slow
def test_with_targets_and_no_pace_the_sustained_rates_decide(simulated):
    options = replace(OPTIONS, num_prompts=None, targets={"itl": 201}, duration=1)
    report = compare(topology(MISTRAL), options, simulated, 8)
    ratio = report.ratios["one engine with 64-token steps"]["sustained rate"]
    assert (report.winner, report.verdict[:21]) == (SPLIT, "Split: split sustains")
    assert ratio.low < 2 < ratio.high
    assert report.rates[SPLIT].value == pytest.approx(20, rel=0.1)


@pytest.mark.slow
def test_a_change_in_the_machines_load_takes_the_verdict_back(simulated, monkeypatch):
    @contextmanager
    def watching(cpus, shares):
        yield
        shares.append(0.5 * (len(shares) == 4))

    monkeypatch.setattr(lineup, "watching", watching)
    report = compare(topology(MISTRAL), OPTIONS, simulated, 3)
    assert report.winner is None
    assert report.verdict.startswith(f"{TOO_CLOSE}: the machine's load changed")


@pytest.mark.slow
def test_a_way_that_does_not_start_is_left_out():
    def settings_for(way):
        if way.unified and way.unified.replicas == 2:
            raise PdctlError("no memory")
        return {}

    report = compare(topology(MISTRAL), OPTIONS, MockTestbed(machine(gib=256), settings_for=settings_for), 2)
    assert list(report.by_label()) == [SPLIT, ONE_ENGINE]
    assert report.warnings == ["replicas failed: no memory"]


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [PdctlError("no memory"), KeyboardInterrupt()])
def test_trouble_in_a_later_round_keeps_the_earlier_turns(trouble):
    def settings_for(way):
        if len(testbed.ways) == 6:
            raise trouble
        return {}

    testbed = MockTestbed(machine(gib=256), settings_for=settings_for)
    report = compare(topology(MISTRAL), OPTIONS, testbed, 2)
    assert (len(report.runs), testbed.up) == (4, 0)
    assert report.interrupted != (report.warnings == ["the comparison ended early: no memory"])


@pytest.mark.parametrize(
    ("host", "ranks", "share"),
    [(machine(efficiency=8, gib=128), 1, "8 of"), (machine(sockets=2, nodes=3, gib=128), 4, "32 of")],
)
def test_one_engine_spans_what_it_can_and_a_handicap_is_told(host, ranks, share):
    ways, (warning,) = three_ways(topology(MISTRAL), MockTestbed(host))
    assert ways[ONE_ENGINE].unified.tensor_parallel == ranks
    assert warning.startswith(f"as {ONE_ENGINE}, only {share}")
