"""python -m benchmarks.proxy: compares the proxies, and exits with 1 if pdctl's misses a goal.

Each proxy has one CPU to itself. Two prefill engines, two decode engines and the load share another.
"""

import argparse
import asyncio
import json
import os
import resource
import sys
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.proxy.contenders import PEERS, Running, command, install_peers, mock_engines, started
from benchmarks.proxy.engines import CROWD
from benchmarks.proxy.load import drive, lasting, request
from tests.deployment import free_port

NAMES = ("pdctl", "vllm-router", "toy")
FLAGS = {
    # Room for every stream of the largest check. The mocks refuse a request that skips prefill.
    "pdctl": ["--max-active", "1024", "--min-split-tokens", "256"],
    "vllm-router": ["--policy", "round_robin"],
}
STREAM_TOKENS = 100
CROWD_TOKENS = 50


@dataclass(frozen=True)
class Figures:
    added_p50_ms: float
    requests_per_s: float
    cpu_us_a_request: float
    cpu_us_a_chunk: float
    mib_at_256_streams: float
    failed: float


async def measure(proxy: Running, engine_port: int, seconds: float) -> Figures:
    await drive(proxy.port, 64, lasting(seconds / 10, lambda: request(1)))
    direct = await drive(engine_port, 1, lasting(seconds / 10, lambda: request(1, b"direct")))
    single = await drive(proxy.port, 1, lasting(seconds / 3, lambda: request(1)))
    before = proxy.cpu_seconds()
    flood = await drive(proxy.port, 64, lasting(seconds, lambda: request(1)))
    between = proxy.cpu_seconds()
    long_requests = (request(STREAM_TOKENS) for _ in range(256))
    streaming = asyncio.create_task(drive(proxy.port, 256, long_requests))
    memory = 0.0
    while not streaming.done():
        await asyncio.sleep(0.2)
        memory = max(memory, proxy.memory_mib())
    streams = await streaming
    return Figures(
        added_p50_ms=(median(single.latencies) - median(direct.latencies)) * 1e3,
        requests_per_s=len(flood.latencies) / flood.seconds,
        cpu_us_a_request=(between - before) / len(flood.latencies) * 1e6,
        cpu_us_a_chunk=(proxy.cpu_seconds() - between) / streams.tokens * 1e6,
        mib_at_256_streams=memory,
        failed=single.failed + flood.failed + streams.failed,
    )


async def soak(proxy: Running, requests: int) -> tuple[list[float], int]:
    """The memory after each tenth of the requests, of which every 50th is a stream, and the failures."""
    memory, failed = [], 0
    for _ in range(10):
        mixed = (request(1 if index % 50 else 2) for index in range(requests // 10))
        failed += (await drive(proxy.port, 64, mixed)).failed
        memory.append(round(proxy.memory_mib(), 1))
    return memory, failed


async def compare(options: argparse.Namespace, proxy_cpu: int) -> dict[str, bool]:
    with ExitStack() as stack:
        ports = stack.enter_context(mock_engines("benchmarks.proxy.engines"))
        proxies = {}
        for name in NAMES:
            port = free_port()
            argv = command(name, options.peers, port, ports[:2], ports[2:]) + FLAGS.get(name, [])
            proxies[name] = stack.enter_context(started(argv, port, proxy_cpu))
        runs: dict[str, list[Figures]] = {name: [] for name in NAMES}
        for _ in range(options.rounds):  # in turns, so that a noisy moment hits all alike
            for name, proxy in proxies.items():
                runs[name].append(await measure(proxy, ports[2], options.seconds))
        figures = {name: Figures(*map(median, zip(*map(astuple, runs[name]), strict=True))) for name in NAMES}
        print_table(figures)
        memory, soak_failures = await soak(proxies["pdctl"], options.soak)
        print(f"\nMiB after each tenth of {options.soak:,} requests:", *memory, flush=True)
        many = (request(CROWD_TOKENS, b"crowd") for _ in range(CROWD))
        crowd = await drive(proxies["pdctl"].port, CROWD, many)
        print(f"{crowd.most_streams} streams at once: {len(crowd.latencies)} whole, {crowd.failed} lost\n")
    ours, theirs = figures["pdctl"], figures["vllm-router"]
    speedup = ours.requests_per_s / theirs.requests_per_s
    goals = {
        f"1.5x the router's requests a second ({speedup:.2f}x)": speedup >= 1.5,
        "no more added latency than the router": ours.added_p50_ms <= theirs.added_p50_ms,
        "no more CPU a chunk than the router": ours.cpu_us_a_chunk <= theirs.cpu_us_a_chunk,
        "under 60 MiB at 256 streams": ours.mib_at_256_streams < 60,
        "2,000 streams at once lose nothing": crowd.most_streams == len(crowd.latencies) == CROWD,
        f"memory grows by under 2 MiB in the last nine tenths of {options.soak:,} requests": max(memory)
        - memory[0]
        < 2,
        "no request fails": not soak_failures and not any(run.failed for run in runs["pdctl"]),
    }
    if options.json:
        results = {name: asdict(figures[name]) for name in NAMES}
        options.json.write_text(
            json.dumps({"version": 1, **results, "soak_mib": memory, "goals": goals}, indent=2)
        )
    return goals


def print_table(figures: dict[str, Figures]) -> None:
    print(f"{'medians':20}", *(f"{name:>12}" for name in figures))
    for field in asdict(figures["pdctl"]):
        print(f"{field:20}", *(f"{getattr(row, field):12,.2f}" for row in figures.values()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="of each run at 64 connections")
    parser.add_argument("--soak", type=int, default=1_000_000, help="requests in the memory check")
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
