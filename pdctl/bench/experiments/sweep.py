"""The search for the highest rate at which 90% of requests meet the targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from pdctl.bench.experiments.run import measure, warm_up
from pdctl.bench.experiments.sustained import MIN_REQUESTS
from pdctl.bench.loadgen.generator import UNFINISHED, try_out
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.slo import EXAMPLE, REQUIRED_ATTAINMENT
from pdctl.bench.progress import QUIET, BenchProgress
from pdctl.bench.report.figures import percent
from pdctl.bench.result import Report, Run
from pdctl.bench.workloads.sizing import MAX_SIZED_RATE, OfferedLoad, Options, Sizer
from pdctl.bench.workloads.workload import all_turns
from pdctl.errors import BadInputError

PRECISION = 1.05  # the search ends when a failing rate is within this factor of a passing one
MAX_STEPS = 10
STEP_SECONDS = 30.0
MIN_CONVERSATIONS = 4
IDLE_LOAD = 0.1  # with so few requests in flight, a lower rate would change nothing


@dataclass(frozen=True)
class Sweep:
    runs: tuple[Run, ...] = ()
    passed: float | None = None  # the highest rate that met the targets
    failed: float | None = None  # the lowest that did not
    interrupted: bool = False

    def next_rate(self, start: float, growth: float, floor: float) -> float | None:
        if self.passed and self.failed:
            return math.sqrt(self.passed * self.failed) if self.failed / self.passed > PRECISION else None
        if self.failed:
            return self.failed / growth if self.failed > floor else None
        return self.passed * growth if self.passed else start

    def after(self, rate: float, run: Run) -> "Sweep":
        runs = (*self.runs, run)
        if run.interrupted:
            return replace(self, runs=runs, interrupted=True)
        return Sweep(runs, rate, self.failed) if run.is_on_target else Sweep(runs, self.passed, rate)

    @property
    def verdict(self) -> str:
        share = f"{REQUIRED_ATTAINMENT:.0%} of requests"
        if self.passed and self.failed:
            return f"{share} meet the targets at {self.passed:.3g} requests/s, and not at {self.failed:.3g}."
        if self.passed:
            return f"At {self.passed:.3g} requests/s, the highest rate tried, {share} still meet the targets."
        if self.failed:
            return f"At no rate down to {self.failed:.3g} requests/s do {share} meet the targets."
        return "No rate was measured."


def find_max_rate(
    run_at: Callable[[float], Run | None], start: float, *, growth: float = 2, floor: float = 0
) -> Sweep:
    """Steps out until one rate passes and one fails, and then bisects. `run_at` gives None to end it."""
    sweep = Sweep()
    while len(sweep.runs) < MAX_STEPS and (rate := sweep.next_rate(start, growth, floor)):
        try:
            run = run_at(rate)
        except KeyboardInterrupt:
            return replace(sweep, interrupted=True)
        if run is None or (sweep := sweep.after(rate, run)).interrupted:
            break
    return sweep


def check_sweepable(options: Options) -> None:
    if not options.targets:
        raise BadInputError("finding the highest rate needs latency targets", f"add {EXAMPLE}")
    if options.sending.max_concurrency:
        raise BadInputError(
            "a concurrency cap would hold back the rates to be tried", "drop --max-concurrency"
        )
    if options.preset == "disturbed":
        raise BadInputError(
            "the disturbed workload has a fixed pace, so there is no rate to search",
            "use --workload rag, or mix the lengths with --random-input-len 32-2500",
        )
    if options.request_rate == math.inf:
        raise BadInputError("the search can't start from an infinite rate", "drop --request-rate")


def _patience(sizer: Sizer, lengths: Sequence[int]) -> float:
    """How long after it was sent a request is given up: by then it has missed a target, or nearly stopped."""
    seconds = {metric: limit / 1000 for metric, limit in sizer.options.targets.items()}
    lone = max(sizer.costs.latency(request) for request in all_turns(sizer.workload.requests))
    first = seconds.get("ttft", max(STEP_SECONDS, 10 * lone))
    gap = min(seconds.get("tpot", math.inf), seconds.get("itl", math.inf))
    return 1 + seconds.get("e2el", first + max(lengths) * (gap if gap < math.inf else 20 * sizer.costs.step))


def time_limit(sizer: Sizer, load: OfferedLoad) -> float:
    patience = _patience(sizer, [turn.output_len for turn in all_turns(load.requests)])
    return max(r.at + sum(turn.think_time + patience for turn in r.turns) for r in load.requests)


def wait_for_backlog(server: BenchServer, load: OfferedLoad, run: Run, progress: BenchProgress) -> None:
    """A server may go on with requests that `run` gave up. These queue behind them."""
    if UNFINISHED in run.failures:
        progress.start("Waiting for the backlog")
        try_out(server, [replace(load.workload.typical, output_len=1)] * server.engines, load.options.sending)


def first_rate(sizer: Sizer) -> float:
    capacity = sizer.costs.capacity(sizer.workload.typical)
    return sizer.options.request_rate or min(MAX_SIZED_RATE, 0.7 * capacity)


def step_load(sizer: Sizer, rate: float, seconds: float) -> OfferedLoad:
    least: float = MIN_REQUESTS
    if (turns := sizer.workload.mean_turns) > 1:
        # A step outlasts its conversations, or their turns would be spread thinner than the rate says.
        least, seconds = max(least, MIN_CONVERSATIONS * turns), max(seconds, 2 * sizer.conversation_seconds)
    return sizer.at_rate(rate, sizer.options.num_prompts or round(max(least, rate * seconds)))


def sweep_server(
    server: BenchServer,
    sizer: Sizer,
    start: float,
    label: str | None = None,
    progress: BenchProgress = QUIET,
    *,
    step_seconds: float = STEP_SECONDS,
    growth: float = 2,
    deadline: float = math.inf,
) -> Sweep:
    """After the first, no step starts that is expected to end after `deadline`, on the monotonic clock."""
    typical = sizer.workload.typical
    runs: list[Run] = []

    def run_at(rate: float) -> Run | None:
        load = step_load(sizer, rate, step_seconds)
        if not runs:
            warm_up(server, load, progress)
        elif monotonic() + load.requests[-1].at + sizer.conversation_seconds > deadline:
            return None
        else:
            wait_for_backlog(server, load, runs[-1], progress)
        runs.append(measure(server, load, label, progress, time_limit(sizer, load)))
        progress.note(f"  {rate:.3g} requests/s: {percent(runs[-1].attainment)} met the targets")
        return runs[-1]

    return find_max_rate(run_at, start, growth=growth, floor=IDLE_LOAD / sizer.costs.latency(typical))


def sweep(
    server: BenchServer, options: Options, label: str | None = None, progress: BenchProgress = QUIET
) -> Report:
    sizer = Sizer(server, options, progress)
    start = first_rate(sizer)
    found = sweep_server(server, sizer, start, label, progress, step_seconds=options.duration or STEP_SECONDS)
    return Report(
        kind="sweep",
        runs=list(found.runs),
        verdict=found.verdict,
        max_rate=found.passed,
        interrupted=found.interrupted,
    )
