"""A queueing estimate of the rate that a layout sustains. It only chooses what to measure."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pdctl.bench.experiments.layouts import EngineLayout, UnitGroup
from pdctl.bench.experiments.steps import size_for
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
        low, high = 0.0, layout.pools[0].replicas / self.costs_of(layout.pools[0]).prefill(self.typical)
        for _ in range(20):
            rate = (low + high) / 2
            low, high = (rate, high) if self._attainment(layout, rate) >= REQUIRED_ATTAINMENT else (low, rate)
        return low

    def costs_of(self, pool: UnitGroup) -> Costs:
        """Of one of its engines."""
        time, costs = (self.units / pool.engine_units) ** self.scaling, self.costs
        return Costs(
            costs.prefill_per_token * time, costs.step * time, costs.step_per_stream * time, costs.batch
        )

    def _attainment(self, layout: EngineLayout, rate: float) -> float:
        ttft, tpot, itl, e2el = (
            self.targets.get(m, math.inf) / 1000 for m in ("ttft", "tpot", "itl", "e2el")
        )
        first, last = layout.pools[0], layout.pools[-1]
        tokens = self.typical.output_len - 1
        prefill = stall = self.costs_of(first).prefill(self.typical)
        prefill_load = rate / first.replicas * prefill

        # By Little's law, an engine decodes (tokens a second) x (time a token) streams at once.
        flow = rate / last.replicas * tokens
        costs = self.costs_of(last)
        step, per_stream = costs.step, costs.step_per_stream
        free = 1 - flow * per_stream - (0 if layout.is_split else prefill_load)
        if free <= 0:
            return 0
        token_time = step / free
        if layout.tuned_steps and itl < prefill + step:
            # A prompt is cut into pieces, and each also waits for the streams' part of its step.
            stall = size_for(itl, costs) * costs.prefill_per_token
            prefill *= 1 + (step + flow * token_time * per_stream) / stall
            if (prefill_load := rate / first.replicas * prefill) >= 1:
                return 0
        wait_allowed = min(ttft, e2el - tokens * token_time) - prefill
        if token_time > min(tpot, itl) or flow * token_time > MAX_BATCH or wait_allowed < 0:
            return 0

        # The tail of the wait in an M/D/c queue, roughly.
        queued = prefill_load ** math.sqrt(first.replicas)
        share = 1 - queued * math.exp(-2 * first.replicas * (1 - prefill_load) * wait_allowed / prefill)
        if not layout.is_split and stall + step > itl:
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
        (one.is_split, one.tuned_steps) == (other.is_split, other.tuned_steps)
        and math.isclose(rates[one], rates[other], rel_tol=TWIN_TOLERANCE)
        and any(
            (a.units, a.replicas) == (b.units, b.replicas)
            for a, b in zip(one.pools, other.pools, strict=True)
        )
    )
