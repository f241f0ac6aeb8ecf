"""The rate that the split sustains on chats mixed with long prompts, beside the best unsplit layout's."""

import math
import random
from dataclasses import replace
from functools import cached_property, partial
from statistics import median
from time import monotonic

from benchmarks.split import probes
from benchmarks.split.results import ONE, REPLICAS, SPLIT, Turn
from benchmarks.split.rows import STREAMS
from benchmarks.split.session import Session
from pdctl.bench.experiments.run import measure
from pdctl.bench.experiments.steps import GAP_STEPS, SIZES, Trial, best_step, size_for
from pdctl.bench.experiments.sustained import RateSearch
from pdctl.bench.experiments.sweep import wait_for_backlog
from pdctl.bench.loadgen.generator import UNFINISHED
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.metrics.slo import Targets
from pdctl.bench.report.figures import duration
from pdctl.bench.result import Run
from pdctl.bench.workloads.sizing import OfferedLoad, Options
from pdctl.bench.workloads.workload import Workload
from pdctl.errors import PdctlError

LONG_SECONDS, ANSWER_SECONDS = 4.0, 4.0  # of one engine, for a long prompt and for the longest answer
LONG_EVERY = 5  # over a tenth, so that no layout can give up on them
FIRST_TOKEN_SLOWDOWN = 3
GAP_ROOM = 1.1  # that a rival's first step size leaves, since its trial is short
STEP_UP = 0.75  # of the gap target; below that, the next size would hold it too
SCREENING_ROUNDS, FINAL_ROUNDS = 2, 7


class Rates:
    def __init__(self, session: Session, given: Targets) -> None:
        self._session, self._given = session, given
        self._journal, self._results = session.journal, session.journal.results
        self._steps: dict[str, int] = {}
        self._screening: RateSearch | None = None

    @cached_property
    def _load(self) -> OfferedLoad:
        """The targets come from one engine's undisturbed speeds, before any set-up has run a rate."""
        session, chance = self._session, random.Random(0)
        long, answer = session.prompt_for(LONG_SECONDS), session.answer_for(ANSWER_SECONDS)
        with session.turn(ONE) as server:
            first_token = median(probes.first_token(server, long, answer=1) for _ in range(3))
            step = probes.token_gap(server, STREAMS, answer)
        seconds = {"ttft": FIRST_TOKEN_SLOWDOWN * first_token, "itl": GAP_STEPS * step}
        targets = {**{metric: 1000 * limit for metric, limit in seconds.items()}, **self._given}
        requests = tuple(
            BenchRequest(
                long if index % LONG_EVERY == 2 else chance.randint(long // 32, long // 8),
                chance.randint(answer // 2, answer),
            )
            for index in range(200 * LONG_EVERY)
        )
        limits = ", ".join(f"{metric.upper()} {duration(ms)}" for metric, ms in targets.items())
        rule = (
            f"{FIRST_TOKEN_SLOWDOWN} times one engine's lone long prompt,"
            f" and {GAP_STEPS} of its steps for {STREAMS} streams"
        )
        self._journal.explain(
            "rate",
            f"One prompt in {LONG_EVERY} has {long:,} tokens, and the others {long // 32} to {long // 8}."
            f" Answers have {answer // 2} to {answer}."
            f" The targets are {limits}{'' if self._given else f': {rule}'}.",
        )
        workload = Workload("chats mixed with long prompts", requests)
        return OfferedLoad(workload, requests[:LONG_EVERY], math.inf, Options(targets=targets))

    def choose_rival(self) -> None:
        """Tunes each unsplit layout's steps, and lets them take turns. The loser stops."""
        session, load = self._session, self._load
        for name in (ONE, REPLICAS):
            try:
                self._tune(name)
            except PdctlError as error:
                self._journal.fault(f"`rate` has no {self._results.title(name)}: {error.message}")
        if not self._steps:
            raise PdctlError("no unsplit layout ran")
        start = 0.7 * session.costs.capacity(load.workload.typical)
        search = RateSearch(list(self._steps), start, self._turn_seconds(SCREENING_ROUNDS))
        for _ in range(SCREENING_ROUNDS):
            search.play_round(partial(self._turn, is_final=False))
        self._screening = search
        session.lineup.others.clear()  # none of these turns enters a ratio
        if search.best(self._steps) == ONE and REPLICAS in self._steps:
            session.lineup.stop(session.setup(REPLICAS))

    def race(self) -> None:
        """Both sides start at the rival's rate so far. No round starts that would end too late."""
        if not self._screening:
            raise PdctlError("no rival was chosen")
        session, results, rival = self._session, self._results, self._screening.best(self._steps)
        for name in (SPLIT, rival):
            with session.turn(name):  # so that the time for any start is not planned for turns
                pass
        # Where both of its turns passed, the estimate is a guess, and may be far over capacity.
        start = min(self._screening.rate(rival).value, self._screening.next_round()[0][rival])
        search = RateSearch([SPLIT, rival], start, self._turn_seconds(FINAL_ROUNDS))
        while len(search.rounds) < 2 * FINAL_ROUNDS:
            rates, count = search.next_round()
            seconds = sum(count / rate + self._tail for rate in rates.values())
            if len(search.rounds) >= 2 and monotonic() + seconds > session.deadline:
                break
            search.play_round(partial(self._turn, is_final=True))
            results.rates = {name: search.rate(name) for name in rates}
            results.rate_ratio = search.ratio(SPLIT, rival)
            self._journal.note(f"rate, split over {rival}: {results.rate_ratio}")
        for caveat in filter(None, map(search.caveat, search.labels)):
            self._journal.explain("rate", f"{results.facts['rate']} Note that {caveat}.")

    @property
    def _tail(self) -> float:
        """The seconds for which a turn usually goes on after its last arrival."""
        return self._session.costs.latency(self._load.requests[2])

    def _turn_seconds(self, rounds: int) -> float:
        return max(0, (self._session.deadline - monotonic()) / (2 * rounds) - self._tail)

    def _tune(self, name: str) -> None:
        """The trial is four chats and a long prompt at once."""
        load, costs = self._load, self._session.costs
        burst = replace(load, requests=tuple(sorted(load.requests, key=lambda request: request.input_len)))
        gap = load.options.targets["itl"] / GAP_ROOM

        def trial(tokens: int) -> Trial:
            with self._session.turn(name, tokens) as server:
                # A burst's first tokens say nothing about a sustained load's, so only its gaps count.
                found = Trial(Trial.of(measure(server, burst), {"itl": gap}).excess)
            self._journal.note(f"{name} with {tokens}-token steps: {found.excess:.2f} of the gap")
            return found

        first = size_for(gap / 1000 / (2 if name == REPLICAS else 1), costs)
        self._steps[name], _ = best_step(first, trial)

    def _turn(self, name: str, number: int, rate: float, count: int, *, is_final: bool) -> Run:
        count = LONG_EVERY * round(count / LONG_EVERY)  # so that every turn has the same mix
        load = self._load.of_round(number + SCREENING_ROUNDS * is_final, rate, count)
        targets, tokens = load.options.targets, self._steps.get(name)
        patience = (targets["ttft"] + max(each.output_len for each in load.requests) * targets["itl"]) / 1000
        with self._session.turn(name, tokens) as server:
            run = measure(server, load, time_limit=load.requests[-1].at + patience)
            excess = Trial.of(run, targets).excess
            wait_for_backlog(server, load, run, self._journal)
        if tokens:
            # The machine's speed drifts, and the rival must not be left with a size that has stopped fitting.
            change = -1 if excess > 1 else 1 if excess < STEP_UP else 0
            self._steps[name] = SIZES[min(len(SIZES) - 1, max(0, SIZES.index(tokens) + change))]
        self._results.turns.append(
            Turn(
                setup=name,
                step_tokens=tokens,
                is_final=is_final,
                rate=rate,
                requests=count,
                attainment=run.attainment or 0,
                queue_grew=run.queue_grew,
                slowest_first_token=run.ms("max", "ttft"),
                longest_gap=run.ms("max", "itl"),
            )
        )
        self._journal.note(f"rate: {self._results.turns[-1]}")
        for error in run.failures.keys() - {UNFINISHED}:
            self._journal.fault(f"a request of `rate` failed on [{self._results.title(name)}]: {error}")
        return run
