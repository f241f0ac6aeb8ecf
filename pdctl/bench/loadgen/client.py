"""A streaming HTTP client that does little more than stamp each chunk's arrival."""

import asyncio
import ssl
from time import perf_counter
from typing import Any, cast
from urllib.parse import quote, urlsplit

import httptools
import orjson

from pdctl.bench.loadgen.request import RequestOutcome
from pdctl.bench.loadgen.server import BenchServer
from pdctl.proxy.wire.timeouts import within
from pdctl.text import printable

REUSE_SECONDS = 1.0  # well inside servers' idle limits, so that no request meets a closing connection
MAX_EVENT_BYTES = 2**22
CUT = "the stream was cut before its end"


def _describe(error: Any) -> str:
    """The message in an OpenAI-style error, or else the error as it is."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return " ".join(printable(str(error)[:300]).split())


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


class EventReader:
    """Reads one response into an Outcome. The `on_` methods are httptools' callbacks."""

    def __init__(self, outcome: RequestOutcome) -> None:
        self.outcome = outcome
        self.ended = False  # the outcome is final
        self.reusable = False  # and the connection can take another request
        self._parser = httptools.HttpResponseParser(self)
        self._now = 0.0
        self._pending = b""
        self._framed = False  # else only the close marks the end of the body
        self._finished = False  # a finish_reason came
        self._in_error_event = False

    def feed(self, data: bytes, now: float) -> None:
        self._now = now
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.end("the reply is not HTTP")

    def closed(self) -> None:
        if self.outcome.http_status is None:
            self.end("the connection closed before any reply")
        elif self._framed and self.outcome.http_status == 200:
            self.end(CUT)
        else:
            self._body_ended()

    def end(self, error: str = "") -> None:
        if not self.ended:
            self.ended = True
            self.outcome.error = error or ("" if self.outcome.chunks else "the reply held no streamed token")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.outcome.http_status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._pending += body
        if self.outcome.http_status == 200:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                if line:
                    self._line(line)
        if len(self._pending) > MAX_EVENT_BYTES:
            self.end("the reply has a line of over 4 MiB")

    def on_message_complete(self) -> None:
        self._body_ended()
        self.reusable = self._parser.should_keep_alive()

    def _body_ended(self) -> None:
        if self.outcome.http_status != 200:
            try:
                error = orjson.loads(self._pending)
            except orjson.JSONDecodeError:
                error = self._pending.decode(errors="replace")
            self.end(f"HTTP {self.outcome.http_status}: {_describe(error)}")
        else:
            self._line(self._pending)
            self.end(CUT if self.outcome.chunks and not self._finished else "")

    def _line(self, line: bytes) -> None:
        if self.ended:
            return
        if not line.startswith(b"data:"):
            self._in_error_event |= line.startswith(b"event:") and line[6:].strip() == b"error"
            return
        data = line[5:].strip()
        if self._in_error_event:
            self.end(f"error event: {_describe(data.decode(errors='replace'))}")
        elif data == b"[DONE]":
            self.end()
        elif data:
            try:
                self._event(orjson.loads(data))
            except (orjson.JSONDecodeError, AttributeError, LookupError, TypeError):
                self.end("an event is not an OpenAI-style chunk")

    def _event(self, event: dict[str, Any]) -> None:
        if event.get("error") or event.get("object") == "error":
            self.end(f"error event: {_describe(event)}")
            return
        if choices := event.get("choices"):
            self.outcome.chunks.append(self._now)
            if reason := choices[0].get("finish_reason"):
                self._finished = True
                if reason in ("abort", "error"):
                    self.end(f"the server ended the stream with finish_reason {reason}")
        if usage := event.get("usage"):
            self.outcome.prompt_tokens = _count(usage.get("prompt_tokens"))
            self.outcome.completion_tokens = _count(usage.get("completion_tokens"))
            details = usage.get("prompt_tokens_details") or {}
            self.outcome.cached_tokens = _count(details.get("cached_tokens")) or 0


class _Connection(asyncio.Protocol):
    def __init__(self, idle: list["_Connection"]) -> None:
        self._idle = idle
        self._reply: EventReader | None = None
        self._ended = asyncio.Event()
        self.heard = perf_counter()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    async def exchange(self, message: bytes, outcome: RequestOutcome, timeout: float) -> None:
        reply, ended = self._reply, self._ended = EventReader(outcome), asyncio.Event()
        self.heard = perf_counter()
        self.transport.write(message)
        try:
            # One timer for each time-out, not for each chunk.
            while not reply.ended and (left := self.heard + timeout - perf_counter()) > 0:
                timer = asyncio.get_running_loop().call_later(left, ended.set)
                await ended.wait()
                ended.clear()
                timer.cancel()
        finally:
            silent = not reply.ended
            reply.end(f"nothing came for {timeout:g} s")
            if silent or outcome.error:
                self._discard(reply)
            elif not reply.reusable:
                # The end of the body may follow [DONE] in a later packet.
                asyncio.get_running_loop().call_later(REUSE_SECONDS, self._discard, reply)

    def _discard(self, reply: EventReader) -> None:
        if self._reply is reply:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self.heard = perf_counter()
        if reply := self._reply:
            reply.feed(data, self.heard)
            if reply.ended:
                self._ended.set()
            if reply.reusable:
                self._reply = None
                self._idle.append(self)

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply:
            self._reply.closed()
            self._ended.set()


class StreamClient:
    def __init__(self, server: BenchServer, timeout: float) -> None:
        url = urlsplit(server.url + server.endpoint)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._address = url.hostname or "", url.port or (443 if self._tls else 80)
        self._timeout = timeout
        self._idle: list[_Connection] = []
        self._open: set[_Connection] = set()
        headers = {"Host": url.netloc, "Content-Type": "application/json", **server.headers}
        lines = [f"POST {quote(url.path, safe='/%:@')} HTTP/1.1", *map(": ".join, headers.items())]
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()

    async def send(self, body: bytes, outcome: RequestOutcome) -> None:
        message = b"%b%d\r\n\r\n%b" % (self._head, len(body), body)
        outcome.sent = perf_counter()
        try:
            connection = self._reuse() or await within(self._timeout, self._connect())
        except (OSError, asyncio.TimeoutError) as error:
            outcome.error = f"could not connect: {str(error) or 'timed out'}"
        else:
            await connection.exchange(message, outcome, self._timeout)
            if connection.transport.is_closing():
                self._open.discard(connection)

    def close(self) -> None:
        for connection in self._open:
            connection.transport.abort()

    def _reuse(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if perf_counter() - connection.heard < REUSE_SECONDS and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
            self._open.discard(connection)
        return None

    async def _connect(self) -> _Connection:
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(
            lambda: _Connection(self._idle), *self._address, ssl=self._tls
        )
        self._open.add(connection)
        return connection
