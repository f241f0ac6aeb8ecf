"""One workload on the same hardware: split, as plain replicas, as one engine, and with tuned steps."""

from dataclasses import replace
from statistics import median

from pdctl.bench.experiments.layouts import Layouts
from pdctl.bench.experiments.run import measure, warm_up
from pdctl.bench.experiments.steps import StepTuner, held_gap, takes_small_steps
from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.experiments.verdict import SPLIT, judge
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import measure_costs
from pdctl.bench.progress import BenchProgress
from pdctl.bench.report.figures import duration
from pdctl.bench.result import Report, Run
from pdctl.bench.workloads.sizing import OfferedLoad, Options, Sizer
from pdctl.errors import BadInputError, PdctlError
from pdctl.masking import mask_text
from pdctl.topology.dump import dump_topology
from pdctl.topology.schema import Topology

REPLICAS, ONE_ENGINE = "replicas", "one engine"


def three_ways(topology: Topology, testbed: Testbed) -> tuple[dict[str, Topology], list[str]]:
    """The topologies by label, and why any is missing or at a disadvantage."""
    if topology.unified is not None:
        raise BadInputError(
            f"{topology.name} is not split, so there is nothing to compare it with",
            "replace `unified` with `prefill` and `decode`, or use `pdctl tune`",
        )
    layouts, ways, warnings = Layouts(topology, testbed), {SPLIT: topology}, []
    for label in (REPLICAS, ONE_ENGINE):
        try:
            rival, ways[label] = layouts.rival(one_engine=label == ONE_ENGINE)
        except BadInputError as error:
            warnings.append(f"can't run as {label} on this hardware: {error.message}")
            continue
        if rival.pools[0].units < len(layouts.used):
            warnings.append(
                f"as {label}, only {rival.pools[0].units} of the split layout's {len(layouts.used)} cores"
                " are used, since a rank keeps to one NUMA node and one kind of core"
            )
    if len(ways) == 1:
        raise BadInputError("; ".join(warnings), "give the roles other CPUs or devices")
    return ways, warnings


class Comparison:
    """Every run gets the same lengths and arrival times, sized on the split deployment."""

    def __init__(
        self, topology: Topology, options: Options, testbed: Testbed, repeats: int, progress: BenchProgress
    ) -> None:
        self._options, self._testbed, self._repeats, self._progress = options, testbed, repeats, progress
        self._ways, self._warnings = three_ways(topology, testbed)
        plans = [testbed.plan(way) for way in self._ways.values()]
        if len({plan.dtype for plan in plans}) > 1:
            self._warnings.append("the layouts run in different dtypes: set `dtype` under engine.args")
        self._max_model_len = min(plan.max_model_len for plan in plans)
        self._untuned = list(self._ways)[-1]  # one engine, or the replicas where it can't span the hardware
        self._tuned: str | None = None
        self._tuning = ""  # a sentence about it
        self._runs: list[Run] = []
        self._load: OfferedLoad | None = None

    def run(self) -> Report:
        for label in list(self._ways):
            try:
                self._measure(label)
            except (PdctlError, KeyboardInterrupt) as error:
                if not self._runs:
                    raise
                if isinstance(error, KeyboardInterrupt):
                    return self._report(interrupted=True)
                self._warnings.append(f"{label} failed: {error.message}")
        return self._report(interrupted=False)

    def _measure(self, label: str) -> None:
        self._progress.start(f"Starting {label}")
        with self._testbed.serve(self._ways[label]) as server:
            shortest = replace(server, max_model_len=self._max_model_len)
            self._load = load = self._load or Sizer(shortest, self._options, self._progress).load()
            warm_up(server, load, self._progress)
            self._repeat(server, load, label)
            if label != self._untuned or not (target := self._gap_to_tune_for()):
                return
            self._progress.start("Sizing the steps")
            costs = measure_costs(server.one_engine(), load.workload.typical, self._options.sending)

        def trial(server: BenchServer) -> Run:
            warm_up(server, load, self._progress)
            return measure(server, load, "Trying the steps", self._progress)

        gap, wanted = target
        try:
            with StepTuner(gap, costs, trial, self._progress).serve(
                self._ways[label], self._testbed
            ) as tuned:
                self._tuned = f"{label} with {tuned.tokens}-token steps"
                self._tuning = f"Those steps {'were tuned to' if tuned.holds else 'still miss'} {wanted}."
                self._ways[self._tuned] = tuned.topology
                self._repeat(tuned.server, load, self._tuned)
        except PdctlError as error:
            self._warnings.append(f"{label} with tuned steps failed: {error.message}")

    def _repeat(self, server: BenchServer, load: OfferedLoad, label: str) -> None:
        for _ in range(self._repeats):
            self._runs.append(measure(server, load, label, self._progress))
            if self._runs[-1].interrupted:
                raise KeyboardInterrupt

    def _held_gap(self, label: str) -> float | None:
        gaps = [gap for run in self._runs if run.label == label and (gap := held_gap(run)) is not None]
        return median(gaps) if gaps else None

    def _gap_to_tune_for(self) -> tuple[float, str] | None:
        """In seconds, and in words. None where smaller steps are not needed, or not possible."""
        targets = {
            "your itl target": self._options.targets.get("itl", 0) / 1000,
            "lending.token_gap": 0 if (paced := self._ways[SPLIT].lending.token_gap) == "auto" else paced,
            "what the split held": self._held_gap(SPLIT),
        }
        gap, source = next(((gap, source) for source, gap in targets.items() if gap), (0, ""))
        if not gap or (held := self._held_gap(self._untuned)) is None:  # no answer had two tokens
            return None
        wanted = f"a token gap of {duration(1000 * gap)} ({source})"
        if held <= gap:
            self._tuning = f"As {self._untuned}, it holds {wanted} without smaller steps."
        elif takes_small_steps(self._ways[self._untuned], self._testbed):
            return gap, wanted
        else:
            self._warnings.append(f"{self._untuned} can't be tuned, since vLLM keeps these prompts whole")
        return None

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
        texts = {label: mask_text(dump_topology(way)) for label, way in self._ways.items()}
        return report.model_copy(update={"verdict": verdict, "winner": winner, "topologies": texts})
