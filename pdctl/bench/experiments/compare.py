"""One workload on the same hardware: split, as plain replicas, as one engine, and with tuned steps."""

from contextlib import closing
from dataclasses import replace

from pdctl.bench.experiments.layouts import Layouts
from pdctl.bench.experiments.lineup import Lineup, Setup, in_turn
from pdctl.bench.experiments.run import measure, warm_up
from pdctl.bench.experiments.steps import GAP_STEPS, Trial, best_step, held_gap, size_for, takes_small_steps
from pdctl.bench.experiments.sustained import MIN_REQUESTS, RateSearch
from pdctl.bench.experiments.sweep import STEP_SECONDS, first_rate, step_load, time_limit, wait_for_backlog
from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.experiments.verdict import SPLIT, TOO_CLOSE, judge, judge_rates, ratios
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import measure_costs
from pdctl.bench.metrics.neighbours import load_change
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


def leaves_rate_open(options: Options) -> bool:
    """Whether there are targets, and nothing that sets the pace."""
    is_timed = options.preset == "disturbed" or (options.dataset and options.dataset.is_timed)
    is_paced = options.request_rate or options.num_prompts or options.sending.max_concurrency
    return bool(options.targets and not is_timed and not is_paced)


class Comparison:
    """In each round, every set-up gets the same requests in the same pattern, sized on the split."""

    def __init__(
        self,
        topology: Topology,
        options: Options,
        testbed: Testbed,
        rounds: int,
        progress: BenchProgress,
        *,
        sweep: bool = False,
    ) -> None:
        self._sweeps = sweep or leaves_rate_open(options)
        if not options.duration and not options.dataset:  # a file plays whole
            options = replace(options, duration=STEP_SECONDS)
        self._options, self._testbed, self._rounds, self._progress = options, testbed, rounds, progress
        ways, self._warnings = three_ways(topology, testbed)
        self._setups = {label: Setup(label, way) for label, way in ways.items()}
        self._max_model_len = min(testbed.plan(way).max_model_len for way in ways.values())
        self._lineup = Lineup(testbed, progress, self._warm_up)
        self._tuned: str | None = None
        self._tuning = ""  # a sentence about it
        self._runs: list[Run] = []
        self._search: RateSearch | None = None
        self._load: OfferedLoad | None = None

    def run(self) -> Report:
        with closing(self._lineup):
            try:
                self._size()
                for label in list(self._setups)[1:]:
                    self._tune(self._setups[label])
                self._lineup.others.clear()
                self._play()
            except KeyboardInterrupt:
                if not self._runs:
                    raise
                return self._report(interrupted=True)
            except PdctlError as error:
                if not self._runs:
                    raise
                self._warnings.append(f"the comparison ended early: {error.message}")
        return self._report(interrupted=False)

    def _warm_up(self, server: BenchServer) -> None:
        if self._load:
            warm_up(server, self._load, self._progress)

    def _size(self) -> None:
        options = self._options
        with self._lineup.turn(self._setups[SPLIT]) as server:
            sizer = Sizer(replace(server, max_model_len=self._max_model_len), options, self._progress)
            seconds = options.duration or STEP_SECONDS
            self._load = step_load(sizer, first_rate(sizer), seconds) if self._sweeps else sizer.load()
            self._sizer = sizer
            self._warm_up(server)
        if not options.targets:
            self._split_gap = held_gap(self._turn(self._setups[SPLIT], self._load, counts=False))

    def _turn(self, setup: Setup, load: OfferedLoad, *, counts: bool = True) -> Run:
        label = setup.label if counts else f"Trying {setup.label}"
        with self._lineup.turn(setup) as server:
            limit = time_limit(self._sizer, load) if self._sweeps else None
            run = measure(server, load, label, self._progress, limit)
            self._runs += [run] * counts
            if run.interrupted:
                raise KeyboardInterrupt
            wait_for_backlog(server, load, run, self._progress)
        return run

    def _tune(self, plain: Setup) -> None:
        """Adds it with its best steps, unless its own hold the gap. If it does not start, it is left out."""
        assert self._load
        load, targets = self._load, self._options.targets
        try:
            with self._lineup.turn(plain) as server:
                if targets and not {"itl", "tpot"} & {*targets}:  # nothing is gained by smaller steps
                    return
                self._progress.start("Sizing the steps")
                costs = measure_costs(server.one_engine(), load.workload.typical, self._options.sending)
            wanted = "your targets"
            if not targets:
                # Steps that matched any gap of the split's could leave the prompts next to no time.
                targets = {"itl": 1000 * max(self._split_gap, GAP_STEPS * costs.step)}
                wanted = f"a token gap of {duration(targets['itl'])}"

            def trial(setup: Setup) -> Trial:
                return Trial.of(self._turn(setup, load, counts=False), targets)

            if (untuned := trial(plain)).holds:
                return
            if not takes_small_steps(plain.topology, self._testbed):
                self._warnings.append(f"{plain.label} can't be tuned, since vLLM keeps these prompts whole")
                return
            first = size_for(targets.get("itl", targets.get("tpot", 0)) / 1000, costs)
            tokens, found = best_step(first, lambda tokens: trial(plain.stepped(tokens)))
        except PdctlError as error:
            self._warnings.append(f"{plain.label} failed: {error.message}")
            del self._setups[plain.label]
            return
        if not found.holds and found.attainment <= untuned.attainment:
            self._warnings.append(f"as {plain.label}, no step size met {wanted}, so it keeps its own")
            return
        tuned = plain.stepped(tokens)
        self._setups[tuned.label] = tuned
        self._tuned, self._tuning = tuned.label, f"Those steps were tuned to {wanted}."
        if self._sweeps and found.attainment > untuned.attainment:
            del self._setups[plain.label]

    def _play(self) -> None:
        assert self._load
        load, setups = self._load, self._setups
        if self._sweeps:
            # A count that the user gave stays, and conversations need theirs to outlast a turn.
            is_fixed = self._options.num_prompts or load.count > len(load.requests)
            least = load.count if is_fixed else MIN_REQUESTS
            seconds = 0 if self._options.num_prompts else load.count / load.rate
            self._search = RateSearch(setups, load.rate, seconds, least)
        for number in range(self._rounds):
            if self._search:
                self._search.play_round(lambda label, *turn: self._turn(setups[label], load.of_round(*turn)))
            else:
                for setup in in_turn(setups.values(), number):
                    self._turn(setup, load.of_round(number, load.rate, load.count))

    def _report(self, *, interrupted: bool) -> Report:
        runs, warnings, search = self._runs, self._warnings, self._search
        shares = [run.breakdown.split_share for run in runs if run.label == SPLIT and run.breakdown]
        if shares and max(shares) < 0.5:
            warnings.append(
                f"the split deployment split only {max(shares):.0%} of these requests;"
                " --set proxy.routing=always splits short prompts too"
            )
        whole = {label: [r for r in runs if r.label == label and not r.interrupted] for label in self._setups}
        rivals, rates = list(whole)[1:], {}
        if search and search.rounds:
            verdict, winner = judge_rates(search)
            rates = {label: search.rate(label) for label in whole}
            paired = {label: {"sustained rate": search.ratio(SPLIT, label)} for label in rivals}
            warnings += filter(None, map(search.caveat, whole))
        else:
            verdict, winner = judge(whole, self._tuned)
            paired = {label: ratios(whole[SPLIT], whole[label]) for label in rivals}
        if self._tuned and self._tuned in verdict:
            verdict += f" {self._tuning}"
        if change := load_change(self._lineup.others):
            verdict, winner = f"{TOO_CLOSE}: {change}. Run it again when the machine is quiet.", None
        return Report(
            kind="compare",
            runs=runs,
            verdict=verdict,
            winner=winner,
            ratios=paired,
            rates=rates,
            topologies={s.label: mask_text(dump_topology(s.standalone)) for s in self._setups.values()},
            interrupted=interrupted,
            warnings=warnings,
        )
