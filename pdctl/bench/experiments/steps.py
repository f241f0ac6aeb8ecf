"""The split's real rival: an unsplit engine whose steps are small enough to hold a token gap.

A stream waits for each step, and a step takes as long as its tokens need. Smaller steps cut the stalls that
splitting removes, but make prompts slower. So the best size is usually the largest that holds the gap.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from pdctl.bench.experiments.lineup import Lineup, Setup, with_steps
from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.metrics.slo import Targets
from pdctl.bench.progress import BenchProgress
from pdctl.bench.result import Run
from pdctl.topology.schema import Topology

SIZES = (8, 12, *(base << shift for shift in range(8) for base in (16, 20, 24, 28)), 4096)
GAP_STEPS = 5  # a gap of so many lone decode steps leaves most of a step to prompts
HELD_SHARE = 0.95  # of streams; the rest of the 10% that may miss is left for late first tokens
MAX_TRIALS = 5
MAX_CHANGE = 4  # from one trial to the next


def size_for(gap: float, costs: Costs) -> int:
    """The largest size whose step is expected to take `gap` seconds at most, or else the smallest."""
    return size_at_most((gap - costs.step) / costs.prefill_per_token)


def size_at_most(tokens: float) -> int:
    return max((size for size in SIZES if size <= tokens), default=SIZES[0])


def takes_small_steps(unsplit: Topology, testbed: Testbed) -> bool:
    """Not where vLLM keeps prompts whole. The planner may also raise BadInputError."""
    return testbed.plan(with_steps(unsplit, SIZES[0])).instances[0].step_tokens is not None


def held_gap(run: Run, metric: str = "itl") -> float:
    """In seconds, the tightest `itl` or `tpot` target that nearly all streams met. 0 if there was none."""
    streams = filter(None, (run.model_extra or {}).get("itls", ()))
    each = [max(gaps) if metric == "itl" else fmean(gaps) for gaps in streams]
    return float(np.quantile(each or [0], HELD_SHARE, method="inverted_cdf"))


class Trial(NamedTuple):
    excess: float  # the gap that was held, over the one that is wanted
    attainment: float = 0

    @classmethod
    def of(cls, run: Run, targets: Targets) -> "Trial":
        if run.interrupted:
            raise KeyboardInterrupt
        gaps = (1000 * held_gap(run, metric) / targets[metric] for metric in {"itl", "tpot"} & {*targets})
        return cls(max(gaps), run.sustained_attainment)

    @property
    def holds(self) -> bool:
        return self.excess <= 1


def best_step(
    first: int, trial: Callable[[int], Trial], may_go_on: Callable[[], bool] = lambda: True
) -> tuple[int, Trial]:
    """Closes in on the largest size that holds the gap. Of those tried, the most on target wins.

    Where none holds it, small steps would only slow the prompts, so of equals the largest wins.
    """
    tried = {first: trial(first)}
    tokens, open_sizes = first, list(SIZES)
    while len(tried) < MAX_TRIALS and may_go_on():
        last = tried[tokens]
        open_sizes = [size for size in open_sizes if (size > tokens if last.holds else size < tokens)]
        # A part of each gap is fixed, so the size must change by more than the gap.
        wanted = size_at_most(tokens / np.clip(last.excess**1.3, 1 / MAX_CHANGE, MAX_CHANGE))
        if not open_sizes or (last.holds and wanted == tokens):
            break
        tokens = int(np.clip(wanted, open_sizes[0], open_sizes[-1]))
        tried[tokens] = trial(tokens)
    best = max(tried, key=lambda size: (tried[size].attainment, tried[size].holds, size))
    return best, tried[best]


@dataclass(frozen=True)
class Tuned:
    server: BenchServer
    topology: Topology
    tokens: int
    holds: bool


@dataclass(frozen=True)
class StepTuner:
    """For `tune`, which has one layout up at a time."""

    gap: float  # the target, in seconds
    costs: Costs  # of the engine, roughly: they choose the first size
    trial: Callable[[BenchServer], Run]  # a sample of the workload
    progress: BenchProgress
    may_restart: Callable[[], bool] = lambda: True  # whether there is time for another trial

    @contextmanager
    def serve(self, unsplit: Topology, testbed: Testbed) -> Iterator[Tuned]:
        plain = Setup("the engines", unsplit)
        with closing(Lineup(testbed, self.progress, warm_up=lambda _: None)) as lineup:

            def trial(tokens: int) -> Trial:
                with lineup.turn(plain.stepped(tokens)) as server:
                    return Trial.of(self.trial(server), {"itl": 1000 * self.gap})

            tokens, found = best_step(size_for(self.gap, self.costs), trial, self.may_restart)
            with lineup.turn(best := plain.stepped(tokens)) as server:
                yield Tuned(server, best.standalone, tokens, found.holds)
