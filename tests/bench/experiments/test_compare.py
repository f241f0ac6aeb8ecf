from dataclasses import replace

import pytest

from pdctl.bench.experiments.compare import ONE_ENGINE, REPLICAS, Comparison, three_ways
from pdctl.bench.experiments.layouts import Layouts, hardware
from pdctl.bench.experiments.verdict import SPLIT
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.progress import QUIET
from pdctl.bench.workloads.presets import Span
from pdctl.bench.workloads.sizing import Options
from pdctl.errors import BadInputError, PdctlError
from tests.bench.builders import MACHINES, MockTestbed, outcome, run_of
from tests.plan.builders import MISTRAL, SMOL, cards, machine, topology

OPTIONS = Options(input_len=Span(10, 90), output_len=Span(2, 2), num_prompts=3, targets={"itl": 60_000})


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
def test_every_way_gets_the_same_requests():
    testbed = MockTestbed(machine(gib=256))
    report = compare(topology(MISTRAL), OPTIONS, testbed, repeats=2)
    assert [run.label for run in report.runs] == [SPLIT] * 2 + [REPLICAS] * 2 + [ONE_ENGINE] * 2
    assert len({tuple(run.input_lens) for run in report.runs}) == 1
    assert "unified:" in report.topologies[REPLICAS]
    assert report.verdict.endswith("holds a token gap of 60.0 s (your itl target) without smaller steps.")


def test_replicas_do_not_lend():
    testbed = MockTestbed(machine(gib=256))
    ways, _ = three_ways(topology(MISTRAL, lending={"mode": "always", "token_gap": 0.2}), testbed)
    plans = {label: testbed.plan(way) for label, way in ways.items()}
    assert [label for label, plan in plans.items() if plan.instances[0].borrow_cpus] == [SPLIT]
    assert not plans[REPLICAS].warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "lending", "source"),
    [
        ({"itl": 200}, {"token_gap": 0.3}, "200 ms (your itl target)"),
        ({}, {"token_gap": 0.2}, "200 ms (lending.token_gap)"),
        ({}, {}, "200 ms (what the split held)"),
    ],
)
def test_one_engine_is_tuned_to_the_token_gap_and_judged(monkeypatch, targets, lending, source):
    def measure(server, load, label, progress):
        """Small steps are as smooth as the split, and give a first token sooner."""
        way = testbed.ways[-1]
        tokens = way.unified and way.unified.args.get("max-num-batched-tokens", 2048)
        ttft, gap = (1 + 50 / tokens, 0.007 + 0.003 * tokens) if tokens else (4, 0.2)
        return run_of(outcome(0, ttft, [gap]), outcome(0, ttft, [0.01] * 300), label=label)

    monkeypatch.setattr("pdctl.bench.experiments.compare.measure", measure)
    testbed = MockTestbed(machine(gib=256))
    monkeypatch.setattr("pdctl.bench.experiments.compare.measure_costs", lambda *_: Costs(0.002, 0.008, 0, 1))
    report = compare(topology(MISTRAL, lending=lending), replace(OPTIONS, targets=targets), testbed, 2)

    assert report.winner == "one engine with 64-token steps"
    assert len(report.by_label()[report.winner]) == 2
    assert report.verdict.endswith(f"Those steps were tuned to a token gap of {source}.")
    assert "max-num-batched-tokens: 64" in report.topologies[report.winner]


@pytest.mark.parametrize(("trouble", "runs"), [(PdctlError("no memory"), 4), (KeyboardInterrupt(), 2)])
def test_trouble_with_one_way_keeps_the_others(trouble, runs):
    def settings_for(way):
        if way.unified and way.unified.replicas == 2:
            raise trouble
        return {}

    report = compare(topology(MISTRAL), OPTIONS, MockTestbed(machine(gib=256), settings_for=settings_for), 2)
    assert len(report.runs) == runs
    assert report.interrupted != (report.warnings == ["replicas failed: no memory"])


@pytest.mark.parametrize(
    ("host", "ranks", "share"),
    [(machine(efficiency=8, gib=128), 1, "8 of"), (machine(sockets=2, nodes=3, gib=128), 4, "32 of")],
)
def test_one_engine_spans_what_it_can_and_a_handicap_is_told(host, ranks, share):
    ways, (warning,) = three_ways(topology(MISTRAL), MockTestbed(host))
    assert ways[ONE_ENGINE].unified.tensor_parallel == ranks
    assert warning.startswith(f"as {ONE_ENGINE}, only {share}")
