"""The measurements. Each gives one figure a repeat."""

import subprocess
import sys
import time
from collections.abc import Iterable, Sequence

import httpx
import numpy as np
import psutil

from pdctl.bench.loadgen.generator import PLAIN, Sending, try_out
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.loadgen.server import BenchServer
from pdctl.engine.metrics import parse_metrics
from pdctl.errors import PdctlError

LONG_PROMPT = 2500
STREAM_PROMPT = 16


def send(
    server: BenchServer, requests: Sequence[BenchRequest], sending: Sending = PLAIN
) -> Sequence[RequestOutcome]:
    outcomes = try_out(server, requests, sending)
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise PdctlError(f"a request failed: {errors[0]}")
    return outcomes


def warm_up(server: BenchServer) -> None:
    send(server, [BenchRequest(160, 4)] * 2)


def first_token(server: BenchServer, tokens: int = LONG_PROMPT, answer: int = 2) -> float:
    return send(server, [BenchRequest(tokens, answer)])[0].ttft


def token_gap(server: BenchServer, streams: int, tokens: int) -> float:
    return float(np.median(send(server, [BenchRequest(STREAM_PROMPT, tokens)] * streams)[0].itls))


def all_at_once(server: BenchServer, requests: Sequence[BenchRequest]) -> float:
    """The seconds until the last is answered."""
    outcomes = send(server, requests)
    return max(each.chunks[-1] for each in outcomes) - min(each.sent for each in outcomes)


def kv_transfer(server: BenchServer, tokens: int, stream_tokens: int = 0) -> tuple[float, float]:
    """One transfer's bytes and seconds, as decode counts them. With a stream, decode is busy meanwhile."""
    assert server.deployment
    decode = next(each.url for each in server.deployment.instances if each.role == "decode")
    with httpx.Client(trust_env=False, timeout=900) as http:
        before = parse_metrics(http.get(f"{decode}/metrics").text)
        body = {"model": server.model, "prompt": [1], "max_tokens": stream_tokens or 1, "ignore_eos": True}
        # Left unread, the stream's events wait in the socket; leaving the block ends it.
        with http.stream("POST", f"{decode}/v1/completions", json={**body, "stream": True}):
            send(server, [BenchRequest(tokens, 2)])
            time.sleep(0.3)
            after = parse_metrics(http.get(f"{decode}/metrics").text)
    if after.transfers != before.transfers + 1 or bool(after.running) != bool(stream_tokens):
        raise PdctlError(f"the KV transfer was not as planned: {before} became {after}")
    return after.transfer_bytes - before.transfer_bytes, after.transfer_seconds - before.transfer_seconds


def idle_cpu(servers: Iterable[BenchServer], seconds: float) -> float:
    """The share of one core that the supervisors and all their processes use."""
    supervisors = [psutil.Process(server.deployment.pid) for server in servers if server.deployment]
    tree = [process for each in supervisors for process in (each, *each.children(recursive=True))]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in tree)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def command_seconds(*arguments: str) -> float:
    before = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - before
