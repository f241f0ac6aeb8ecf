"""An engine container's probe and preStop hook. Standard library only, and quick to start.

pdctl_hooks.py health PORT
pdctl_hooks.py drain PORT LEAST_SECONDS MOST_SECONDS [PROXY_PORT]
"""

import socket
import sys
import time

QUIET_SECONDS = 3.0
# Blocks in use with no request running are a prefill's, held until decode has read them.
_WORK = (b"vllm:num_requests_running{", b"vllm:num_requests_waiting{", b"vllm:kv_cache_usage_perc{")
_DONE = (b"vllm:request_success_total{",)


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


def _total(metrics: bytes, series: tuple[bytes, ...]) -> float:
    return sum(float(line.split()[-1]) for line in metrics.splitlines() if line.startswith(series))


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
        except TimeoutError:
            busy = True
        if busy:
            leave = max(leave, time.monotonic() + QUIET_SECONDS)
        elif time.monotonic() >= leave:
            return
        time.sleep(QUIET_SECONDS / 6)


if __name__ == "__main__":
    action, port, *rest = sys.argv[1:]
    if action == "drain":
        drain(int(port), float(rest[0]), float(rest[1]), *map(int, rest[2:]))
    elif get(int(port), "/health") is None:
        sys.exit(f"the engine on port {port} is not healthy")
