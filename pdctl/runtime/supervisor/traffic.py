"""The lengths of recent requests, from the engines' counters, and the ratio that would suit them better."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from math import inf

from pdctl.engine.metrics import EngineMetrics
from pdctl.plan.rebalance import rebalance
from pdctl.plan.result import Plan
from pdctl.runtime.inputs import Inputs
from pdctl.runtime.status import BetterRatio, TrafficStatus
from pdctl.topology.workload import Lengths

_WINDOW_SECONDS = 1800
_ENOUGH_REQUESTS = 100  # lengths vary so much that the mean of fewer says little
_LAG_SECONDS = 5  # an engine's counters are read this long after a request at the latest


class Traffic:
    def __init__(self) -> None:
        self._counts: Mapping[int, Counter[str]] = {}  # by generation, as last read
        self._recent: deque[tuple[float, Counter[str]]] = deque()  # what they gained, and when
        self._totals: Counter[str] = Counter()  # of `_recent`
        self._busy_at = -inf
        self._pauses = 0
        self._advised: tuple[Plan, Lengths, BetterRatio | None] | None = None

    def observe(self, now: float, engines: Mapping[int, tuple[str, EngineMetrics]], in_flight: int) -> None:
        """Takes each generation's role and metrics, and the proxy's requests."""
        counts = {generation: _counted(*engine) for generation, engine in engines.items()}
        gained = sum((own - self._counts.get(each, own) for each, own in counts.items()), Counter[str]())
        self._counts = counts
        if in_flight:
            self._busy_at = now
        # Without clients, it was a canary.
        if gained and now - self._busy_at <= _LAG_SECONDS and not self._pauses:
            self._recent.append((now, gained))
            self._totals += gained
        while self._recent and self._recent[0][0] < now - _WINDOW_SECONDS:
            self._totals -= self._recent.popleft()[1]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For pdctl's own requests, which may follow a client's at once."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @property
    def requests(self) -> int:
        return self._totals["requests"]

    def lengths(self) -> Lengths | None:
        totals = self._totals
        if not (requests := self.requests):
            return None
        prompt = _rounded(totals["prompts"] / requests)
        uncached = _rounded(
            prompt * min(1, totals["computed"] / totals["begun"]) if totals["begun"] else prompt
        )
        return Lengths(prompt, _rounded(totals["answers"] / requests), prompt - uncached)

    def status(self, plan: Plan, inputs: Inputs) -> TrafficStatus | None:
        if self.requests < _ENOUGH_REQUESTS or not (lengths := self.lengths()):
            return None
        if not (self._advised and self._advised[0] is plan and self._advised[1] == lengths):
            self._advised = plan, lengths, _better_ratio(plan, inputs, lengths)
        return TrafficStatus(self.requests, *lengths, self._advised[2])


def _counted(role: str, metrics: EngineMetrics) -> Counter[str]:
    """A request ends on one decode, or one unified engine. Any engine may have computed its prompt."""
    counts = {"computed": metrics.computed_tokens}
    if role != "prefill":
        counts |= {
            "requests": metrics.finished,
            "prompts": metrics.finished_prompt_tokens,
            "answers": metrics.finished_answer_tokens,
            "begun": metrics.computed_tokens + metrics.cached_tokens + metrics.loaded_tokens,
        }
    return Counter({name: int(value) for name, value in counts.items()})


def _rounded(tokens: float) -> int:
    """To two figures, so that the advice holds still and is seldom planned again."""
    return max(1, round(float(f"{tokens:.2g}")))


def _better_ratio(plan: Plan, inputs: Inputs, lengths: Lengths) -> BetterRatio | None:
    decode_cpus = {cpu for each in plan.instances if each.role == "decode" for cpu in each.cpus}
    prefills = [each for each in plan.instances if each.role == "prefill"]
    # Roles that lend each other their cores already follow the traffic.
    is_lending = any(decode_cpus.intersection(each.borrow_cpus) for each in prefills)
    if not prefills or is_lending:
        return None
    found = rebalance(inputs.as_read_for(plan), lengths)
    return BetterRatio(**asdict(found)) if found else None
