"""python -m benchmarks.proxy: compares the proxies, and exits with 1 if pdctl's misses a goal.

Each proxy has one CPU to itself. Two prefill engines, two decode engines and the load share another.
pdctl has keys, limits and usage on. `pdctl-10k` has 10,000 keys and a million recorded requests.
A machine's speed drifts, so the proxies take short turns, and each ratio pairs the turns of one round.
"""

import argparse
import asyncio
import json
import os
import resource
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.proxy.contenders import PEERS, Running, command, install_peers, mock_engines, started
from benchmarks.proxy.engines import CROWD
from benchmarks.proxy.load import drive, lasting, request
from benchmarks.proxy.team import BUSY_KEYS, DAYS, MANY_KEYS, team_flags
from pdctl.bench.experiments.lineup import in_turn
from pdctl.bench.metrics.paired import paired_ratio
from pdctl.bench.report.figures import interval
from tests.deployment import free_port

NAMES = ("pdctl", "pdctl-10k", "vllm-router", "toy")
TEAMS = {"pdctl": (BUSY_KEYS, 0), "pdctl-10k": (MANY_KEYS, DAYS)}  # keys, and days of recorded requests
FLAGS = {
    # Room for every stream of the largest check. The mocks refuse a request that skips prefill.
    "pdctl": ["--max-active", "1100", "--min-split-tokens", "256"],
    "vllm-router": ["--policy", "round_robin"],
}
STREAM_TOKENS = 100
CROWD_TOKENS = 50
# Each asks for one token. pdctl keeps a stream's token ids to resume it, and tracks shared starts to route.
FLOODS = {
    "whole_answers_per_s": partial(request, 1, is_stream=False),
    "streams_per_s": partial(request, 1),
    "shared_start_streams_per_s": partial(request, 1, shares_start=True),
}

Figures = dict[str, float]


async def measure(proxy: Running, engine_port: int, seconds: float) -> Figures:
    figures, failed = {}, 0
    for name, make in FLOODS.items():
        await drive(proxy.port, 64, lasting(seconds / 10, make))  # idle connections to engines have closed
        before = proxy.cpu_seconds()
        flood = await drive(proxy.port, 64, lasting(seconds, make))
        figures[name] = len(flood.latencies) / flood.seconds
        # Well under 1, the load or the mocks were the limit, and the rate says little of the proxy.
        busy = (proxy.cpu_seconds() - before) / flood.seconds
        figures["least_cpu_use"] = min(busy, figures.pop("least_cpu_use", busy))
        failed += flood.failed
    direct = await drive(engine_port, 1, lasting(seconds / 10, lambda: request(1, b"direct")))
    single = await drive(proxy.port, 1, lasting(seconds / 3, lambda: request(1)))
    before, memory = proxy.cpu_seconds(), 0.0
    long_requests = (request(STREAM_TOKENS) for _ in range(256))
    streaming = asyncio.create_task(drive(proxy.port, 256, long_requests))
    while not streaming.done():
        await asyncio.sleep(0.2)
        memory = max(memory, proxy.memory_mib())
    streams = await streaming
    return figures | {
        "added_p50_ms": max(median(single.latencies) - median(direct.latencies), 1e-6) * 1e3,  # noise aside
        "cpu_us_a_chunk": (proxy.cpu_seconds() - before) / streams.tokens * 1e6,
        "mib_at_256_streams": memory,
        "failed": failed + single.failed + streams.failed,
    }


async def soak(proxy: Running, requests: int) -> tuple[list[float], int]:
    """The memory after each tenth of the requests, of which every other is a stream, and the failures."""
    memory, failed = [], 0
    for _ in range(10):
        mixed = (request(1 if index % 50 else 2, is_stream=index % 2 == 0) for index in range(requests // 10))
        failed += (await drive(proxy.port, 64, mixed)).failed
        memory.append(round(proxy.memory_mib(), 1))
    return memory, failed


async def compare(options: argparse.Namespace, proxy_cpu: int) -> dict[str, bool]:
    with ExitStack() as stack:
        ports = stack.enter_context(mock_engines("benchmarks.proxy.engines"))
        proxies, folder = {}, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in NAMES:
            port, program = free_port(), "pdctl" if name in TEAMS else name
            argv = command(program, options.peers, port, ports[:2], ports[2:]) + FLAGS.get(program, [])
            argv += team_flags(folder, *TEAMS[name]) if name in TEAMS else []
            proxies[name] = stack.enter_context(started(argv, port, proxy_cpu))
            await drive(port, 1, (request(1) for _ in range(BUSY_KEYS)))
        runs: dict[str, list[Figures]] = {name: [] for name in NAMES}
        for index in range(options.rounds):
            for name in in_turn(NAMES[:-1], index):
                runs[name].append(await measure(proxies[name], ports[2], options.seconds))
        runs["toy"].append(await measure(proxies["toy"], ports[2], options.seconds))  # it is far behind
        series = {name: {key: [run[key] for run in runs[name]] for key in runs[name][0]} for name in NAMES}
        ratios = print_table(series)
        scaled = {name: paired_ratio(series["pdctl-10k"][name], series["pdctl"][name]) for name in FLOODS}
        print("\npdctl-10k / pdctl (95%):", *(interval(each) for each in scaled.values() if each), sep="  ")
        memory, soak_failures = await soak(proxies["pdctl"], options.soak)
        print(f"\nMiB after each tenth of {options.soak:,} requests:", *memory, flush=True)
        many = (request(CROWD_TOKENS, b"crowd") for _ in range(CROWD))
        crowd = await drive(proxies["pdctl"].port, CROWD, many)
        print(f"{crowd.most_streams} streams at once: {len(crowd.latencies)} whole, {crowd.failed} lost\n")
    goals = {
        **{f"1.5x the router's {name}": ratios[name] >= 1.5 for name in FLOODS},
        "more requests a second than the router": all(ratios[name] > 1 for name in FLOODS),
        "10,000 keys and a million recorded requests cost under 3%": all(
            each and each.value > 0.97 for each in scaled.values()
        ),
        "no more added latency than the router": ratios["added_p50_ms"] <= 1,
        "no more CPU a chunk than the router": ratios["cpu_us_a_chunk"] <= 1,
        "under 60 MiB at 256 streams": median(series["pdctl"]["mib_at_256_streams"]) < 60,
        "2,000 streams at once lose nothing": crowd.most_streams == len(crowd.latencies) == CROWD,
        f"memory grows by under 2 MiB in the last nine tenths of {options.soak:,} requests": max(memory)
        - memory[0]
        < 2,
        "no request fails": not soak_failures and not any(any(series[name]["failed"]) for name in TEAMS),
    }
    if options.json:
        options.json.write_text(
            json.dumps({"version": 2, **series, "soak_mib": memory, "goals": goals}, indent=2)
        )
    return goals


def print_table(series: dict[str, dict[str, list[float]]]) -> Figures:
    """Returns pdctl's ratios to the router."""
    ratios = {}
    print(f"{'medians':26}", *(f"{name:>12}" for name in series), "  pdctl / router (95%)")
    for key, ours in series["pdctl"].items():
        medians = (f"{median(each[key]):12,.2f}" for each in series.values())
        if ratio := paired_ratio(ours, series["vllm-router"][key]):
            ratios[key] = ratio.value
        print(f"{key:26}", *medians, f"  {interval(ratio)}" if ratio else "")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.8, help="of each run at 64 connections")
    parser.add_argument("--soak", type=int, default=200_000, help="requests in the memory check")
    parser.add_argument("--peers", type=Path, default=PEERS, help="where to install them")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds < 0.5 or options.soak < 10:
        parser.error("use at least 1 round, 0.5 seconds and a soak of 10")
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        sys.exit("the benchmark needs two CPUs")
    install_peers(options.peers)
    os.sched_setaffinity(0, {cpus[0]})
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 16_384), hard_limit))
    goals = uvloop.run(compare(options, cpus[-1]))
    for goal, is_met in goals.items():
        print("met   " if is_met else "MISSED", goal)
    sys.exit(not all(goals.values()))


if __name__ == "__main__":
    main()
