"""One workload on the same hardware three ways: split, as plain replicas, and as one engine."""

from dataclasses import replace

from pdctl.bench.experiments.layouts import units_of
from pdctl.bench.experiments.run import measure, warm_up
from pdctl.bench.experiments.testbed import Testbed, hardware, unsplit
from pdctl.bench.experiments.verdict import SPLIT, judge
from pdctl.bench.progress import QUIET, BenchProgress
from pdctl.bench.result import Report, Run
from pdctl.bench.workloads.sizing import Options, Sizer
from pdctl.errors import BadInputError, PdctlError
from pdctl.masking import mask_text
from pdctl.plan.result import Plan
from pdctl.topology.dump import dump_topology
from pdctl.topology.schema import Topology

REPLICAS, ONE_ENGINE = "replicas", "one engine"
REPEATS = 3


def _candidates(topology: Topology, plan: Plan, testbed: Testbed) -> dict[str, list[Topology]]:
    """For each rival, the ways to lay it out on the split plan's hardware, the most natural first."""
    ids, engines = hardware(plan), len(plan.instances)
    shapes: dict[str, list[tuple[int, int | None]]]  # (replicas, ranks in each)
    if plan.platform == "cpu":
        # A rank works from one node's memory, so one engine needs a rank on each node.
        nodes = len({core.node for core in testbed.host.cores if set(core.cpus) & set(ids)})
        ranks = sum(instance.tensor_parallel for instance in plan.instances)
        shapes = {
            REPLICAS: [
                (engines, ranks // engines if ranks % engines == 0 else None),
                (ranks, 1),
                (engines, 1),
            ],
            ONE_ENGINE: [(1, size) for size in range(nodes, 0, -1)],
        }
    else:
        even = [count for count in range(2, len(ids) + 1) if len(ids) % count == 0]
        nearest = sorted(even, key=lambda count: abs(count - engines))
        shapes = {REPLICAS: [(count, len(ids) // count) for count in nearest], ONE_ENGINE: [(1, len(ids))]}
    return {label: [unsplit(topology, plan, ids, *shape) for shape in ways] for label, ways in shapes.items()}


def three_ways(topology: Topology, testbed: Testbed) -> tuple[dict[str, Topology], list[str]]:
    """The topologies by label, and why any is missing or at a disadvantage."""
    if topology.unified is not None:
        raise BadInputError(
            f"{topology.name} is not split, so there is nothing to compare it with",
            "replace `unified` with `prefill` and `decode`, or use `pdctl tune`",
        )
    ways, warnings = {SPLIT: topology}, []
    split = testbed.plan(topology)
    offered = units_of(split.instances, split, testbed)
    for label, candidates in _candidates(topology, split, testbed).items():
        reason = "there is only one device"
        for candidate in candidates:
            try:
                rival = testbed.plan(candidate)
            except BadInputError as error:
                reason = error.message
            else:
                ways[label] = candidate
                if (used := units_of(rival.instances, rival, testbed)) < offered:
                    warnings.append(
                        f"as {label}, only {used} of the split layout's {offered} cores are used,"
                        " since a rank keeps to one NUMA node and one kind of core"
                    )
                break
        else:
            warnings.append(f"can't run as {label} on this hardware: {reason}")
    if len(ways) == 1:
        raise BadInputError("; ".join(warnings), "give the roles other CPUs or devices")
    return ways, warnings


def compare(
    topology: Topology,
    options: Options,
    testbed: Testbed,
    repeats: int = REPEATS,
    progress: BenchProgress = QUIET,
) -> Report:
    """Every run gets the same lengths and arrival times, sized on the split deployment."""
    ways, warnings = three_ways(topology, testbed)
    plans = [testbed.plan(way) for way in ways.values()]
    if len({plan.dtype for plan in plans}) > 1:
        warnings.append("the layouts run in different dtypes: set `dtype` under engine.args")
    runs: list[Run] = []
    load, interrupted = None, False
    for label, way in ways.items():
        progress.start(f"Starting {label}")
        try:
            with testbed.serve(way) as server:
                shortest = replace(server, max_model_len=min(plan.max_model_len for plan in plans))
                load = load or Sizer(shortest, options, progress).load()
                warm_up(server, load, progress)
                for _ in range(repeats):
                    runs.append(measure(server, load, label, progress))
                    if runs[-1].interrupted:
                        raise KeyboardInterrupt
        except KeyboardInterrupt:
            if not runs:
                raise
            interrupted = True
            break
        except PdctlError as error:
            if not runs:
                raise
            warnings.append(f"{label} failed: {error.message}")

    shares = [run.breakdown.split_share for run in runs if run.label == SPLIT and run.breakdown]
    if shares and max(shares) < 0.5:
        warnings.append(
            f"the split deployment split only {max(shares):.0%} of these requests;"
            " --set proxy.routing=always splits short prompts too"
        )
    report = Report(kind="compare", runs=runs, interrupted=interrupted, warnings=warnings)
    verdict, winner = judge(report.by_label())
    texts = {label: mask_text(dump_topology(way)) for label, way in ways.items()}
    return report.model_copy(update={"verdict": verdict, "winner": winner, "topologies": texts})
