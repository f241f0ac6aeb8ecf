"""The split's real rival: an unsplit engine whose steps are small enough to hold a token gap.

A stream waits for each step, and a step takes as long as its tokens need. Smaller steps cut the stalls that
splitting removes, but make prompts slower. So the tuned size is the largest that holds the gap.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.metrics.slo import REQUIRED_ATTAINMENT
from pdctl.bench.progress import BenchProgress
from pdctl.bench.report.figures import duration
from pdctl.bench.result import Run
from pdctl.topology.schema import Topology

SIZES = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
MAX_STARTS = 3  # vLLM fixes the size when it starts
MAX_GROWTH = 4  # from one start to the next


def size_for(gap: float, costs: Costs) -> int:
    """The largest size whose step is expected to take `gap` seconds at most, or else the smallest."""
    return _at_most((gap - costs.step) / costs.prefill_per_token)


def _at_most(tokens: float) -> int:
    return max((size for size in SIZES if size <= tokens), default=SIZES[0])


def with_steps(unsplit: Topology, tokens: int) -> Topology:
    assert unsplit.unified
    args = {**unsplit.unified.args, "max-num-batched-tokens": tokens}
    # vLLM wants a token for each sequence. It lowers its own default, but refuses the user's.
    if (unsplit.settings("unified").get("max-num-seqs") or 0) > tokens:
        args["max-num-seqs"] = tokens
    return unsplit.model_copy(update={"unified": unsplit.unified.model_copy(update={"args": args})})


def takes_small_steps(unsplit: Topology, testbed: Testbed) -> bool:
    """Not where vLLM keeps prompts whole. The planner may also raise BadInputError."""
    return testbed.plan(with_steps(unsplit, SIZES[0])).instances[0].step_tokens is not None


def held_gap(run: Run) -> float | None:
    """In seconds, the gap that 90% of streams never exceeded: the tightest `itl` target that the run met."""
    longest = [max(gaps) for gaps in (run.model_extra or {}).get("itls", ()) if gaps]
    return float(np.quantile(longest, REQUIRED_ATTAINMENT, method="inverted_cdf")) if longest else None


@dataclass(frozen=True)
class Tuned:
    server: BenchServer
    topology: Topology
    tokens: int
    holds: bool


@dataclass(frozen=True)
class StepTuner:
    gap: float  # the target, in seconds
    costs: Costs  # of the engine, roughly: they choose the sizes to try
    trial: Callable[[BenchServer], Run]  # a sample of the workload
    progress: BenchProgress
    may_restart: Callable[[], bool] = lambda: True

    @contextmanager
    def serve(self, unsplit: Topology, testbed: Testbed) -> Iterator[Tuned]:
        """Starts it, and again with another size while its trial says that one would be better."""
        tokens, known_to_hold = size_for(self.gap, self.costs), None
        too_large = SIZES[-1] + 1
        for starts in range(1, MAX_STARTS + 1):
            topology = with_steps(unsplit, tokens)
            self.progress.start(f"Starting with {tokens}-token steps")
            with testbed.serve(topology) as server:
                if (run := self.trial(server)).interrupted:
                    raise KeyboardInterrupt
                held, better = held_gap(run), tokens
                if held:
                    self.progress.note(f"  {tokens}-token steps held a gap of {duration(1000 * held)}")
                    better = _at_most(min(self._corrected(tokens, held), too_large - 1))
                    if held <= self.gap:
                        known_to_hold = tokens
                    else:
                        too_large, better = tokens, known_to_hold or better
                # A larger size may miss, so it is tried only with a start left to go back.
                starts_needed = 2 if better > tokens else 1
                if better == tokens or starts + starts_needed > MAX_STARTS or not self.may_restart():
                    yield Tuned(server, topology, tokens, holds=(held or 0) <= self.gap)
                    return
            tokens = better

    def _corrected(self, tokens: int, held: float) -> float:
        """A gap is a step without prompts, and a part that grows with the size."""
        fixed = min(self.costs.step, 0.8 * held)
        return tokens * min(MAX_GROWTH, (self.gap - fixed) / (held - fixed))
