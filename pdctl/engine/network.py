"""Small HTTP requests that end on time, whatever the network does."""

import contextlib
import queue
import ssl
import threading
from collections.abc import Mapping
from dataclasses import dataclass


class UnreachableError(Exception):
    """No answer came. The text says why."""


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes


def fetch(
    url: str,
    *,
    seconds: float,
    limit: int = 32 * 2**20,
    headers: Mapping[str, str] | None = None,
    proxy: str | None = None,
    verify: ssl.SSLContext | bool = True,
) -> Answer:
    """GETs at most about `limit` bytes of `url`."""
    import httpx  # slow to import, and a plan for a cached model needs no network

    results: queue.SimpleQueue[Answer | Exception] = queue.SimpleQueue()

    def get() -> None:
        try:
            with (
                httpx.Client(proxy=proxy, verify=verify, timeout=seconds, follow_redirects=True) as client,
                client.stream("GET", url, headers=headers) as response,
            ):
                body = bytearray()
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) >= limit:
                        break
                results.put(Answer(response.status_code, response.headers, bytes(body)))
        except Exception as error:
            results.put(error)

    # A thread, since httpx's time-outs cover neither name look-ups nor a server that trickles.
    threading.Thread(target=get, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        result = results.get(timeout=seconds)
        if isinstance(result, Answer):
            return result
        if not isinstance(result, httpx.TimeoutException):
            raise UnreachableError(str(result) or type(result).__name__)
    raise UnreachableError(f"no answer in {seconds:g} s")
