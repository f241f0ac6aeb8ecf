"""The rate that a layout sustains, by the plan's forecast and queueing. It only chooses what to measure."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pdctl.bench.experiments.layouts import EngineLayout, UnitGroup
from pdctl.bench.experiments.steps import size_for
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.metrics.slo import REQUIRED_ATTAINMENT, Targets
from pdctl.plan.forecast.speed import MAX_BATCH, EngineSpeed

TWIN_TOLERANCE = 0.1


@dataclass(frozen=True)
class Forecast:
    costs: Costs  # as one engine showed them
    speed: EngineSpeed  # that engine's forecast, which says how the costs change with an engine's size
    node_units: float  # the cores of a NUMA node, or 1 for devices
    typical: BenchRequest
    targets: Targets

    def max_rate(self, layout: EngineLayout) -> float:
        first, last = self.costs_of(layout.pools[0]), self.costs_of(layout.pools[-1])
        low, high = 0.0, layout.pools[0].replicas / first.prefill(self.typical)
        for _ in range(20):
            rate = (low + high) / 2
            holds = self._attainment(layout, rate, first.prefill(self.typical), last) >= REQUIRED_ATTAINMENT
            low, high = (rate, high) if holds else (low, rate)
        return low

    def costs_of(self, pool: UnitGroup) -> Costs:
        """Of one of its engines."""
        units = pool.engine_units
        sized = replace(self.speed, cores=units, nodes=units / self.node_units, ranks=pool.tensor_parallel)
        known, wanted = self._expected(self.speed), self._expected(sized)
        return Costs(
            self.costs.prefill_per_token * wanted.prefill_per_token / known.prefill_per_token,
            self.costs.step * wanted.step / known.step,
            self.costs.step_per_stream * wanted.step_per_stream / known.step_per_stream,
            self.costs.batch,
        )

    def _expected(self, speed: EngineSpeed) -> Costs:
        prompt, batch = self.typical.input_len, max(2, self.costs.batch)
        step = speed.step_seconds(1, prompt)
        per_stream = (speed.step_seconds(batch, prompt) - step) / (batch - 1)
        return Costs(1 / speed.prompt_rate(prompt), step, per_stream, batch)

    def _attainment(self, layout: EngineLayout, rate: float, prefill: float, costs: Costs) -> float:
        """`prefill` is a prompt's time, and `costs` are those of an engine that decodes."""
        ttft, tpot, itl, e2el = (
            self.targets.get(m, math.inf) / 1000 for m in ("ttft", "tpot", "itl", "e2el")
        )
        first, last = layout.pools[0], layout.pools[-1]
        tokens = self.typical.output_len - 1
        stall = prefill
        prefill_load = rate / first.replicas * prefill

        # By Little's law, an engine decodes (tokens a second) x (time a token) streams at once.
        flow = rate / last.replicas * tokens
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
    """In the order in which to measure."""
    rates = {layout: forecast.max_rate(layout) for layout in layouts}
    # Where no layout is expected to meet the targets, those with the most throughput go first.
    unbounded = replace(forecast, targets={})
    ranked = sorted(rates, key=lambda layout: (rates[layout], unbounded.max_rate(layout)), reverse=True)
    # The forecast is rough, so a short list of variants of its favourite would bet everything on it.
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
