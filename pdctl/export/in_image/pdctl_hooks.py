"""An engine container's probes and preStop hook. Standard library only, and quick to start.

pdctl_hooks.py health PORT
pdctl_hooks.py progress PORT SECONDS
pdctl_hooks.py drain PORT LEAST_SECONDS MOST_SECONDS [PROXY_PORT]
"""

import os
import re
import select
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

QUIET_SECONDS = 3.0
POLL_SECONDS = 0.5
WRITE_SECONDS = 20
WRITES_VARIABLE = "PDCTL_WRITES_DIR"  # the connector's folder, if the engine has a disk cache
# Blocks in use with no request running are a prefill's, held until decode has read them.
_WORK = (b"vllm:num_requests_running{", b"vllm:num_requests_waiting{", b"vllm:kv_cache_usage_perc{")
_DONE = (b"vllm:request_success_total{",)
# A prefill chunk gives no token and counts no step, but it does take blocks.
_POSITION = re.compile(
    rb'^vllm:(?:iteration_tokens_total_count|generation_tokens_total|kv_cache_usage_perc)\{.*engine="(\d+)".*',
    re.MULTILINE,
)
# A model has one route or the other.
_SMALLEST_REQUESTS = {"/v1/completions": '{"prompt": "a", "max_tokens": 1}', "/pooling": '{"input": "a"}'}


def get(port: int, path: str) -> bytes | None:
    """The body of a 200. None if the server is gone or unwell; TimeoutError if it is only slow."""
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
            connection.sendall(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n".encode())
            head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    except ConnectionError:
        return None
    return body if head.split()[1:2] == [b"200"] else None


def is_listening(port: int) -> bool:
    """It sends nothing, since the server may speak only TLS."""
    try:
        socket.create_connection(("127.0.0.1", port), timeout=10).close()
    except ConnectionError:
        return False
    return True


def makes_progress(port: int, seconds: float) -> bool:
    """Whether each data-parallel rank moves, or answers a request, in that time.

    /health only reads a flag. Metrics alone won't do either, since a frozen core reports no new request.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(TimeoutError):
            if get(port, "/health") is None:
                return False
            start = _positions(port)
            time.sleep(1)  # a busy engine then needs no request
            return all(_wakes(port, rank, start.get(rank), deadline) for rank in start or [0])
    return False


def _positions(port: int) -> dict[int, list[bytes]]:
    positions: dict[int, list[bytes]] = {}
    for sample in _POSITION.finditer(get(port, "/metrics") or b""):
        positions.setdefault(int(sample[1]), []).append(sample[0])
    return positions


def _wakes(port: int, rank: int, start: list[bytes] | None, deadline: float) -> bool:
    if _positions(port).get(rank) != start:
        return True
    for path, body in _SMALLEST_REQUESTS.items():
        with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
            connection.sendall(
                f"POST {path} HTTP/1.0\r\nHost: 127.0.0.1\r\nX-data-parallel-rank: {rank}\r\n"
                f"Authorization: Bearer {os.environ.get('VLLM_API_KEY', 'none')}\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            while not select.select([connection], [], [], 1)[0]:
                if _positions(port).get(rank) != start:
                    return True
                if time.monotonic() > deadline:
                    return False
            if connection.makefile("rb").read().split()[1:2] != [b"404"]:
                break
    return True


def _total(metrics: bytes, series: tuple[bytes, ...]) -> float:
    return sum(float(line.split()[-1]) for line in metrics.splitlines() if line.startswith(series))


def _is_in_hidden_step(port: int, deadline: float) -> bool:
    """Gauges change only after a step, so a long first one looks idle. A request has to wait for its end."""
    start = _positions(port)
    for rank in start or [0]:
        if not _wakes(port, rank, start.get(rank), deadline):
            return True
    time.sleep(POLL_SECONDS)  # for the answers of that step to leave
    return _total(get(port, "/metrics") or b"", _WORK) > 0


def drain(port: int, least_seconds: float, most_seconds: float, proxy_port: int | None = None) -> None:
    """Holds SIGTERM back, on which vLLM aborts its requests, until nothing needs this engine."""
    start = time.monotonic()
    leave, latest = start + least_seconds, start + most_seconds
    finished = None
    while time.monotonic() < latest:
        try:
            metrics = get(port, "/metrics")
            if metrics is None:
                return
            before, finished = finished, _total(metrics, _DONE)
            proxy_lives = proxy_port is not None and is_listening(proxy_port)
            busy = proxy_lives or finished != before or _total(metrics, _WORK) > 0
            if not busy and time.monotonic() >= leave:
                if not _is_in_hidden_step(port, latest):
                    return
                busy = True
        except (TimeoutError, ConnectionError):
            busy = True
        if busy:
            leave = max(leave, time.monotonic() + QUIET_SECONDS)
        time.sleep(POLL_SECONDS)


def finish_writes() -> None:
    """Waits for the disk cache. Each worker has a file that is empty unless it has blocks to write."""
    folder, deadline = os.environ.get(WRITES_VARIABLE), time.monotonic() + WRITE_SECONDS
    while folder and time.monotonic() < deadline:
        with suppress(FileNotFoundError):  # another engine of the pod has just ended
            if not any(path.stat().st_size for path in Path(folder).glob("*.writes")):
                return
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    action, port, *rest = sys.argv[1:]
    if action == "drain":
        drain(int(port), float(rest[0]), float(rest[1]), *map(int, rest[2:]))
        finish_writes()
    elif action == "progress":
        if not makes_progress(int(port), float(rest[0])):
            sys.exit(f"the engine on port {port} is dead, or has made no progress for {rest[0]} s")
    elif get(int(port), "/health") is None:
        sys.exit(f"the engine on port {port} is not healthy")
