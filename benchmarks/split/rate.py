"""The highest rate at which 90% of chats and long prompts meet their targets: split, and unsplit."""

import random
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from benchmarks.split import probes
from benchmarks.split.lineup import BURST, GAPS, LONG_PROMPT, Lineup
from benchmarks.split.results import ONE, SIDES, SMALL, BestRate, Step
from pdctl.bench.experiments.run import measure
from pdctl.bench.experiments.sweep import MAX_STEPS, Sweep
from pdctl.bench.loadgen.generator import UNFINISHED
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.metrics.slo import Targets
from pdctl.bench.result import Run
from pdctl.bench.workloads.sizing import OfferedLoad, Options
from pdctl.bench.workloads.workload import Workload

ROW = "rate"
LONG, LONG_EVERY = BenchRequest(1000, 32), 5  # over a tenth, so that no layout can give up on them
CHAT_INPUT, CHAT_OUTPUT = (32, 128), (32, 64)
MIX = (
    f"One request in {LONG_EVERY} has a prompt of {LONG.input_len:,} tokens, and the others are chats of"
    f" {CHAT_INPUT[0]} to {CHAT_INPUT[1]}."
)
# The rival holds this gap with room to spare, and could not with steps twice as large.
GAP_ROOM = 1.5
FIRST_TOKEN_ROOM = 2.0
GROWTH = 1.4
FLOOR = 0.2  # of the first rate
# A rough share of the time that goes to prompts, at a rate that just passes. It only chooses the first rate.
PROMPT_SHARE = 0.6


def mixed_workload(count: int) -> Workload:
    chance = random.Random(0)
    chats = [BenchRequest(chance.randint(*CHAT_INPUT), chance.randint(*CHAT_OUTPUT)) for _ in range(count)]
    requests = [LONG if index % LONG_EVERY == 2 else chat for index, chat in enumerate(chats)]
    return Workload("chats mixed with long prompts", tuple(requests))


class Side:
    """Set-ups of which only the best counts: a rate passes if any of them passes it."""

    def __init__(self, name: str, setups: Sequence[str]) -> None:
        self.name, self.sweep = name, Sweep()
        self._setups = list(setups)  # the last to pass comes first

    @property
    def best(self) -> BestRate:
        return BestRate(setup=self._setups[0], passed=self.sweep.passed, failed=self.sweep.failed)

    def try_rate(self, rate: float, run_at: Callable[[str, float], Run | None]) -> bool:
        """False if `run_at` gave up before the rate was decided."""
        for index, setup in enumerate(self._setups):
            if (run := run_at(setup, rate)) is None:
                return False
            if run.is_on_target:
                # All later rates are higher, so those that just failed are out.
                del self._setups[:index]
                break
        assert run
        self.sweep = self.sweep.after(rate, run)
        return True


def search(sides: Sequence[Side], start: float, run_at: Callable[[str, float], Run | None]) -> Iterator[Side]:
    """The sides take turns, until each has its rate or `run_at` gives None. Yields each that learnt more."""
    waiting = list(sides)
    while waiting:
        side = waiting.pop(0)
        rate = side.sweep.next_rate(start, GROWTH, FLOOR * start)
        if rate and len(side.sweep.runs) < MAX_STEPS and side.try_rate(rate, run_at):
            waiting.append(side)
            yield side


def calibrate(lineup: Lineup) -> tuple[Targets, float]:
    """The targets, from the unsplit engines' own figures, and the prompt tokens a second to start at."""
    figures = lineup.journal.results.figures
    for name, row, setup in ((f"prompt {ONE}", "prompt", ONE), (f"longest gap {SMALL}", GAPS, SMALL)):
        if name not in figures:
            lineup.measure(row, setup)
    prompt = lineup.figure(f"prompt {ONE}")
    seconds = {"ttft": FIRST_TOKEN_ROOM * prompt, "itl": GAP_ROOM * lineup.figure(f"longest gap {SMALL}")}
    targets = {metric: float(f"{1000 * limit:.2g}") for metric, limit in seconds.items()}
    return targets, PROMPT_SHARE * LONG_PROMPT / prompt


def measure_rates(lineup: Lineup, count: int, deadline: float, given: Targets) -> None:
    """Every step has the same `count` requests. None starts that would end after `deadline`."""
    journal, workload = lineup.journal, mixed_workload(count)
    targets, tokens_a_second = calibrate(lineup)
    journal.results.targets = targets = {**targets, **given}
    lineup.keep_only([setup for side in SIDES.values() for setup in side])
    patience = (targets["ttft"] + CHAT_OUTPUT[1] * targets["itl"]) / 1000

    def run_at(setup: str, rate: float) -> Run | None:
        requests = tuple(workload.schedule(count, rate))
        if monotonic() + requests[-1].at + targets["ttft"] / 1000 > deadline:
            return None
        server, load = lineup.turn(setup), OfferedLoad(workload, requests, rate, Options(targets=targets))
        run = measure(server, load, time_limit=requests[-1].at + patience)
        if run.interrupted:
            raise KeyboardInterrupt
        step = Step(
            setup=setup,
            rate=rate,
            attainment=run.attainment or 0,
            passed=run.is_on_target,
            slowest_first_token=run.ms("max", "ttft"),
            longest_gap=run.ms("max", "itl"),
        )
        journal.results.steps.append(step)
        journal.note(f"rate {setup}: {step.attainment:.0%} on target at {rate:.3g} requests/s")
        for error in run.failures.keys() - {UNFINISHED}:
            journal.fault(f"`{ROW}` failed on [{journal.results.title(setup)}]: {error}")
        if UNFINISHED in run.failures:  # these queue behind what the engines still work on
            probes.send(server, BURST[: server.engines])
        lineup.check_engines(setup)
        return run

    chosen = {name: [setup for setup in side if setup in lineup.setups] for name, side in SIDES.items()}
    sides = [Side(name, setups) for name, setups in chosen.items() if setups]
    for side in search(sides, tokens_a_second / workload.typical.input_len, run_at):
        journal.results.rates[side.name] = side.best
        journal.note(f"{side.name}: {side.sweep.verdict}")
