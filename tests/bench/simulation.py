"""Engines in virtual time: prompts queue for prefill, and streams share each decode step.

Its laws differ from the forecast's on purpose. Speed follows Amdahl's law, tensor parallelism costs time, and
a KV transfer is not free.
"""

import math
from collections import deque
from dataclasses import dataclass

from pdctl.bench.experiments.steps import size_for
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.result import Run
from pdctl.bench.workloads.workload import arrival_times

HAND_OVER_SECONDS = 0.02


@dataclass(frozen=True)
class Simulation:
    unit_costs: Costs  # of an engine on one core or device
    serial_share: float
    request: object
    targets: dict

    def costs(self, pool):
        time = self.serial_share + (1 - self.serial_share) / pool.engine_units
        time *= 1.05 ** (pool.tensor_parallel - 1)
        one = self.unit_costs
        return Costs(one.prefill_per_token * time, one.step * time, one.step_per_stream * time, one.batch)

    def run(self, layout, rate, count=150):
        sent = arrival_times(count, rate, 1, seed=0).tolist()
        prefill = self.costs(layout.pools[0]).prefill(self.request)
        ready = sent
        if layout.is_split:
            free, ready = [0.0] * layout.pools[0].replicas, []
            for time in sent:
                engine = free.index(min(free))
                free[engine] = max(free[engine], time) + prefill
                ready.append(free[engine] + HAND_OVER_SECONDS)
        pool, good, pieces = layout.pools[-1], 0, 1
        if layout.tuned_steps:  # a tuner leaves room for the streams
            pieces = math.ceil(
                self.request.input_len / size_for(0.8 * self.targets["itl"] / 1000, self.costs(pool))
            )
        for engine in range(pool.replicas):
            jobs = deque(sorted(zip(ready, sent, strict=True))[engine :: pool.replicas])
            good += self._decode(jobs, self.costs(pool), 0 if layout.is_split else prefill, pieces)
        figures = {"completed": count, "duration": 1, "request_throughput": 1, "output_throughput": 1}
        return Run(**figures, request_rate=rate, attainment=good / count)

    def _decode(self, jobs, costs, prefill, pieces):
        """How many of `jobs` met the targets on one engine, which takes a prompt in `pieces` steps."""
        limits = {metric: self.targets.get(metric, 1e9) / 1000 for metric in ("ttft", "tpot", "itl")}
        tokens = self.request.output_len - 1
        now, good, step, last_stall, streams = 0.0, 0, 0, -1, deque()
        pieces_done = 0
        while jobs or streams:
            if not streams:
                now = max(now, jobs[0][0])
            has_prompt = bool(jobs) and jobs[0][0] <= now
            pieces_done += has_prompt
            joining = jobs.popleft() if has_prompt and pieces_done % pieces == 0 else None
            gap = costs.step_with(len(streams) + has_prompt) + has_prompt * prefill / pieces
            now, step = now + gap, step + 1
            last_stall = step if gap > limits["itl"] else last_stall
            if streams and streams[0][0] + tokens == step:
                first_step, first_time, in_time = streams.popleft()
                good += in_time and last_stall <= first_step and now - first_time <= tokens * limits["tpot"]
            if joining:
                streams.append((step, now, now - joining[1] <= limits["ttft"]))
        return good
