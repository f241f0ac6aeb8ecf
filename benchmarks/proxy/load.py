"""A closed-loop load generator that checks every answer."""

import asyncio
import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import cast

import httptools

from benchmarks.proxy.team import BUSY_KEYS, key
from pdctl.proxy.wire.timeouts import within

PROMPT = b"The quick brown fox jumps over the lazy dog. " * 91  # 4 KB
_serials = itertools.count()
_keys = itertools.cycle([b"authorization: Bearer %b\r\n" % key(n).encode() for n in range(BUSY_KEYS)])


@dataclass
class Tally:
    latencies: "array[float]" = field(default_factory=lambda: array("d"))  # of the good answers
    failed: int = 0
    tokens: int = 0
    most_streams: int = 0  # that had begun and not ended at one time
    open_streams: int = 0
    seconds: float = 0


def request(
    tokens: int, model: bytes = b"mock", *, is_stream: bool = True, shares_start: bool = False
) -> tuple[bytes, int]:
    """No two prompts are alike. Their difference comes first, or last as it does after a system prompt."""
    serial = b"%012d " % next(_serials)
    body = b'{"model":"%b","prompt":"%b","max_tokens":%d,"stream":%b}' % (
        *(model, PROMPT + serial if shares_start else serial + PROMPT),
        *(tokens, b"true" if is_stream else b"false"),
    )
    head = b"POST /v1/completions HTTP/1.1\r\nhost: mock\r\ncontent-type: application/json\r\n"
    return b"%b%bcontent-length: %d\r\n\r\n%b" % (head, next(_keys), len(body), body), tokens


def lasting(seconds: float, make: Callable[[], tuple[bytes, int]]) -> Iterator[tuple[bytes, int]]:
    end = perf_counter() + seconds
    while perf_counter() < end:
        yield make()


class Client(asyncio.Protocol):
    def __init__(self, requests: Iterator[tuple[bytes, int]], tally: Tally) -> None:
        self.closed = asyncio.get_running_loop().create_future()
        self._requests, self._tally = requests, tally
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._wanted = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tally.failed += bool(self._wanted)
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def send_next(self) -> None:
        message, self._wanted = next(self._requests, (b"", 0))
        self._began = perf_counter()
        if message:
            self._transport.write(message)
        else:
            self._transport.close()

    def on_headers_complete(self) -> None:
        self._tally.open_streams += 1
        self._tally.most_streams = max(self._tally.most_streams, self._tally.open_streams)

    def on_message_complete(self) -> None:
        body, tally = b"".join(self._pieces), self._tally
        self._pieces.clear()
        tally.open_streams -= 1
        ending = b"[DONE]\n\n" if body.startswith(b"data:") else b"}"
        is_whole = body.count(b'" tok"') == self._wanted and body.endswith(ending)
        if is_whole and self._parser.get_status_code() == 200:
            tally.latencies.append(perf_counter() - self._began)
            tally.tokens += self._wanted
        else:
            tally.failed += 1
        self.send_next()


async def drive(port: int, connections: int, requests: Iterator[tuple[bytes, int]]) -> Tally:
    loop, tally = asyncio.get_running_loop(), Tally()
    clients = [
        (await loop.create_connection(lambda: Client(requests, tally), "127.0.0.1", port))[1]
        for _ in range(connections)
    ]
    began = perf_counter()
    for client in clients:
        client.send_next()
    await within(600, asyncio.gather(*(client.closed for client in clients)))
    tally.seconds = perf_counter() - began
    return tally
