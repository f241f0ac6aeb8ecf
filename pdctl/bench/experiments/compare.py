"""One workload on the same hardware: split, as plain replicas, as one engine, and with tuned steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from pdctl.bench.experiments.layouts import units_of
from pdctl.bench.experiments.run import measure, warm_up
from pdctl.bench.experiments.steps import StepTuner, held_gap, takes_small_steps
from pdctl.bench.experiments.testbed import Testbed, hardware, lone_engine, unsplit
from pdctl.bench.experiments.verdict import SPLIT, judge
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import Costs, measure_costs
from pdctl.bench.progress import QUIET, BenchProgress
from pdctl.bench.report.figures import duration
from pdctl.bench.result import Report, Run
from pdctl.bench.workloads.sizing import OfferedLoad, Options, Sizer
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


class _Comparison:
    """Every run gets the same lengths and arrival times, sized on the split deployment."""

    def __init__(
        self, topology: Topology, options: Options, testbed: Testbed, repeats: int, progress: BenchProgress
    ) -> None:
        self._options, self._testbed, self._repeats, self._progress = options, testbed, repeats, progress
        self.ways, self._warnings = three_ways(topology, testbed)
        plans = [testbed.plan(way) for way in self.ways.values()]
        if len({plan.dtype for plan in plans}) > 1:
            self._warnings.append("the layouts run in different dtypes: set `dtype` under engine.args")
        self._max_model_len = min(plan.max_model_len for plan in plans)
        # The one to tune. Where one engine can't span the hardware, replicas are the rival.
        self._untuned = ONE_ENGINE if ONE_ENGINE in self.ways else REPLICAS
        self._tuned: str | None = None
        self._tuning = ""  # a sentence about it
        self._runs: list[Run] = []
        self._load: OfferedLoad | None = None
        self._costs: Costs | None = None

    def run(self) -> Report:
        stages: dict[str, Callable[[], None]]
        stages = {label: partial(self._measure_way, label) for label in self.ways}
        stages[f"{self._untuned} with tuned steps"] = self._measure_tuned
        for label, stage in stages.items():
            try:
                stage()
            except KeyboardInterrupt:
                if not self._runs:
                    raise
                return self._report(interrupted=True)
            except PdctlError as error:
                if not self._runs:
                    raise
                self._warnings.append(f"{label} failed: {error.message}")
        return self._report(interrupted=False)

    def _measure_way(self, label: str) -> None:
        self._progress.start(f"Starting {label}")
        with self._testbed.serve(self.ways[label]) as server:
            shortest = replace(server, max_model_len=self._max_model_len)
            self._load = load = self._load or Sizer(shortest, self._options, self._progress).load()
            warm_up(server, load, self._progress)
            self._repeat(server, load, label)
            if label == self._untuned and self._gap_target():
                self._progress.start("Sizing the steps")
                engine = lone_engine(server)
                self._costs = measure_costs(engine, load.workload.typical, self._options.sending)

    def _repeat(self, server: BenchServer, load: OfferedLoad, label: str) -> None:
        for _ in range(self._repeats):
            self._runs.append(measure(server, load, label, self._progress))
            if self._runs[-1].interrupted:
                raise KeyboardInterrupt

    def _held_gap(self, label: str) -> float | None:
        gaps = [gap for run in self._runs if run.label == label and (gap := held_gap(run)) is not None]
        return median(gaps) if gaps else None

    def _gap_target(self) -> tuple[float, str] | None:
        """In seconds, and where it is from. None if no answer has two tokens, and nothing was asked for."""
        candidates = {
            "your itl target": self._options.targets.get("itl", 0) / 1000,
            "lending.token_gap": self.ways[SPLIT].lending.token_gap,
            "what the split held": self._held_gap(SPLIT),
        }
        return next(((gap, source) for source, gap in candidates.items() if gap), None)

    def _measure_tuned(self) -> None:
        target, held, load = self._gap_target(), self._held_gap(self._untuned), self._load
        if held is None or not (target and load and self._costs):
            return
        gap, untuned = target[0], self.ways[self._untuned]
        wanted = f"a token gap of {duration(1000 * gap)} ({target[1]})"
        if held <= gap:
            self._tuning = f"As {self._untuned}, it holds {wanted} without smaller steps."
            return
        if not takes_small_steps(untuned, self._testbed):
            self._warnings.append(f"{self._untuned} can't be tuned, since vLLM keeps these prompts whole")
            return

        def trial(server: BenchServer) -> Run:
            warm_up(server, load, self._progress)
            return measure(server, load, "Trying the steps", self._progress)

        with StepTuner(gap, self._costs, trial, self._progress).serve(untuned, self._testbed) as tuned:
            self._tuned = label = f"{self._untuned} with {tuned.tokens}-token steps"
            self.ways[label] = tuned.topology
            outcome = "were tuned to" if tuned.holds else "still miss"
            self._tuning = f"Those steps {outcome} {wanted}."
            self._repeat(tuned.server, load, label)

    def _report(self, *, interrupted: bool) -> Report:
        runs, warnings = self._runs, self._warnings
        shares = [run.breakdown.split_share for run in runs if run.label == SPLIT and run.breakdown]
        if shares and max(shares) < 0.5:
            warnings.append(
                f"the split deployment split only {max(shares):.0%} of these requests;"
                " --set proxy.routing=always splits short prompts too"
            )
        report = Report(kind="compare", runs=runs, interrupted=interrupted, warnings=warnings)
        verdict, winner = judge(report.by_label(), self._tuned)
        if not self._tuned or self._tuned in verdict:
            verdict = f"{verdict} {self._tuning}".strip()
        texts = {label: mask_text(dump_topology(way)) for label, way in self.ways.items()}
        return report.model_copy(update={"verdict": verdict, "winner": winner, "topologies": texts})


def compare(
    topology: Topology,
    options: Options,
    testbed: Testbed,
    repeats: int = REPEATS,
    progress: BenchProgress = QUIET,
) -> Report:
    return _Comparison(topology, options, testbed, repeats, progress).run()
