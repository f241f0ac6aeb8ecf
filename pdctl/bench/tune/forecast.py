"""A queueing estimate of the rate that a layout sustains. It only chooses what to measure."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pdctl.bench.experiments.layouts import EngineLayout, UnitGroup
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.metrics.slo import REQUIRED_ATTAINMENT, Targets

MAX_BATCH = 256  # vLLM's usual limit
# An engine with twice the hardware is 2**scaling times as fast. Costs come from one size, so this is unknown.
SCALINGS = (0.8, 0.95, 0.6)
TWIN_TOLERANCE = 0.1


@dataclass(frozen=True)
class Forecast:
    costs: Costs  # of one engine ...
    units: float  # ... on so many cores or devices
    typical: BenchRequest
    targets: Targets
    scaling: float = SCALINGS[0]

    def max_rate(self, layout: EngineLayout) -> float:
        low, high = 0.0, layout.pools[0].replicas / self._prefill_seconds(layout.pools[0])
        for _ in range(20):
            rate = (low + high) / 2
            low, high = (rate, high) if self._attainment(layout, rate) >= REQUIRED_ATTAINMENT else (low, rate)
        return low

    def _speed(self, pool: UnitGroup) -> float:
        return float((pool.engine_units / self.units) ** self.scaling)

    def _prefill_seconds(self, pool: UnitGroup) -> float:
        return self.costs.prefill(self.typical) / self._speed(pool)

    def _attainment(self, layout: EngineLayout, rate: float) -> float:
        ttft, tpot, itl, e2el = (
            self.targets.get(m, math.inf) / 1000 for m in ("ttft", "tpot", "itl", "e2el")
        )
        first, last = layout.pools[0], layout.pools[-1]
        tokens = self.typical.output_len - 1
        prefill = self._prefill_seconds(first)
        prefill_load = rate / first.replicas * prefill

        # By Little's law, an engine decodes (tokens a second) x (time a token) streams at once.
        flow = rate / last.replicas * tokens
        step, per_stream = (
            cost / self._speed(last) for cost in (self.costs.step, self.costs.step_per_stream)
        )
        free = 1 - flow * per_stream - (0 if layout.is_split else prefill_load)
        if free <= 0:
            return 0
        token_time = step / free
        wait_allowed = min(ttft, e2el - tokens * token_time) - prefill
        if token_time > min(tpot, itl) or flow * token_time > MAX_BATCH or wait_allowed < 0:
            return 0

        # The tail of the wait in an M/D/c queue, roughly.
        queued = prefill_load ** math.sqrt(first.replicas)
        share = 1 - queued * math.exp(-2 * first.replicas * (1 - prefill_load) * wait_allowed / prefill)
        if not layout.is_split and prefill + step > itl:
            # A stream misses if any prompt reaches its engine while it lasts.
            share *= math.exp(-rate / last.replicas * tokens * token_time)
        return float(share)


def rank_layouts(layouts: Collection[EngineLayout], forecast: Forecast) -> list[EngineLayout]:
    """In the order in which to measure: the best under each of SCALINGS, then the second best, and so on."""
    rankings = []
    for scaling in SCALINGS:
        likely = replace(forecast, scaling=scaling)
        # Where no layout is expected to meet the targets, those with the most throughput go first.
        unbounded = replace(likely, targets={})
        scores = {layout: (likely.max_rate(layout), unbounded.max_rate(layout)) for layout in layouts}
        rankings.append(sorted(scores, key=scores.__getitem__, reverse=True))
    ranked = dict.fromkeys(layout for place in zip(*rankings, strict=True) for layout in place)
    # The forecast is rough, so a short list of variants of its favourite would bet everything on it.
    rates = {layout: forecast.max_rate(layout) for layout in ranked}
    distinct: list[EngineLayout] = []
    for layout in ranked:
        if not any(_are_twins(layout, other, rates) for other in distinct):
            distinct.append(layout)
    return list(dict.fromkeys([*distinct, *ranked]))


def _are_twins(one: EngineLayout, other: EngineLayout, rates: Mapping[EngineLayout, float]) -> bool:
    """They share one role's engines, and the rest is not expected to matter."""
    return (
        one.is_split == other.is_split
        and math.isclose(rates[one], rates[other], rel_tol=TWIN_TOLERANCE)
        and any(
            (a.units, a.replicas) == (b.units, b.replicas)
            for a, b in zip(one.pools, other.pools, strict=True)
        )
    )
