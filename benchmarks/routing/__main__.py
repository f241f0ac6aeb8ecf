"""python -m benchmarks.routing: compares the routing of conversations, and exits with 1 on a missed goal.

Each run has four new prefill engines, four new decode engines and a new proxy. Both proxies get the same
lengths, arrival times and think times.
"""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

from benchmarks.proxy.contenders import PEERS, command, install_router, mock_engines, started
from pdctl.bench.loadgen.generator import generate
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.workloads.presets import random_workload
from pdctl.engine.metrics import parse_metrics
from pdctl.topology.workload import PRESETS
from tests.deployment import free_port

NAMES = ("pdctl", "vllm-router")
RATES = {"multi-turn": 40, "agent": 20}  # turns a second


@dataclass(frozen=True)
class RoutingFigures:
    computed: int
    first_token_p50_ms: float
    first_token_p90_ms: float
    gap_p99_ms: float
    failed: int


def measure(name: str, peers: Path, requests: list[BenchRequest]) -> RoutingFigures:
    with mock_engines("benchmarks.routing.engines") as ports:
        port, half = free_port(), len(ports) // 2
        argv = command(name, peers, port, ports[:half], ports[half:])
        if name == "vllm-router":
            argv += ["--policy", "cache_aware"]
        with started(argv, port, max(os.sched_getaffinity(0))):
            server = BenchServer(f"http://127.0.0.1:{port}", "mock", takes_token_ids=False)
            outcomes = generate(server, requests).outcomes
        pages = [httpx.get(f"http://127.0.0.1:{each}/metrics", trust_env=False).text for each in ports]
    good = [outcome for outcome in outcomes if not outcome.error]
    if not good:
        sys.exit(f"every request through {name} failed: {outcomes[0].error}")
    median, p90 = np.percentile([outcome.ttft for outcome in good], (50, 90)) * 1e3
    gap = np.percentile(np.concatenate([outcome.itls for outcome in good]), 99) * 1e3
    computed = int(sum(parse_metrics(page).computed_tokens for page in pages))
    return RoutingFigures(computed, median, p90, float(gap), len(outcomes) - len(good))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="in which conversations start")
    parser.add_argument("--workload", choices=RATES, action="append", help="only this one; repeats")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", type=Path, default=PEERS, help="where to install vllm-router")
    options = parser.parse_args()
    if not 0.1 <= options.seconds <= 3600:
        parser.error("use 0.1 to 3,600 seconds")
    install_router(options.peers)
    goals = {}
    for preset in options.workload or RATES:
        workload, rate = random_workload(preset, PRESETS[preset], options.seed), RATES[preset]
        count = round(rate * options.seconds)
        requests = workload.schedule(count, rate, seed=options.seed)
        print(f"{workload.name}; {count} turns in {len(requests)} conversations", flush=True)
        ours, theirs = (measure(name, options.peers, requests) for name in NAMES)
        print(f"{'':20}", *(f"{name:>12}" for name in NAMES))
        for field, value in vars(ours).items():
            print(f"{field:20} {value:12,.0f} {vars(theirs)[field]:12,.0f}")
        print(flush=True)
        tokens, p90 = ours.computed / theirs.computed, ours.first_token_p90_ms / theirs.first_token_p90_ms
        goals[f"{preset}: fewer prompt tokens computed than the router ({tokens:.2f}x)"] = tokens < 1
        goals[f"{preset}: a lower p90 first token than the router ({p90:.2f}x)"] = p90 < 1
        goals[f"{preset}: no request fails"] = not (ours.failed or theirs.failed)
    for goal, is_met in goals.items():
        print("met   " if is_met else "MISSED", goal)
    sys.exit(not all(goals.values()))


if __name__ == "__main__":
    main()
