"""A pool of kept-alive connections to one server. Its owner calls `sweep`, which enforces deadlines."""

import asyncio
import errno
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from math import inf
from time import monotonic
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from pdctl.connector.tally import HEADER as TALLY_HEADER
from pdctl.proxy.wire.batch import Batch
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault
from pdctl.proxy.wire.server import StreamSource
from pdctl.proxy.wire.timeouts import within

CONNECT_SECONDS = 10
IDLE_SECONDS = 3  # vLLM closes an idle connection after 5
STALE_SECONDS = 2  # a connection that was already closing when we reused it fails at once
_MESSAGE = b"%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n%b"
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class StreamSink(Protocol):
    """Takes an event stream as it arrives, without waking the request's task."""

    def accepts(self, reply: "HttpReply") -> bool:
        """Whether a reply with this head is a stream. If not, its body is collected."""

    def attach(self, source: StreamSource | None) -> None: ...

    def feed(self, data: bytes) -> float:
        """Returns how long to wait for more; 0 leaves the deadline alone. May raise UpstreamError."""


@dataclass(slots=True)
class HttpReply:
    status: int = 0
    content_type: bytes = b"application/json"
    headers: bytes = b""  # those that a client should see too
    body: bytes = b""
    was_streamed: bool = False
    tally: bytes = b""  # of an engine that has pdctl's middleware


@cache
def _tls_context(verify: bool) -> ssl.SSLContext:
    """Loading the system's certificates for each connection would stall every stream."""
    context = ssl.create_default_context()
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


async def fetch(url: str, line: bytes, headers: bytes, seconds: float) -> bytes | None:
    """The body of a 200, on a connection of its own, which an engine's ejection leaves alone."""
    pool = ConnectionPool(url)
    try:
        reply = await within(seconds, pool.request(line, headers, b"", seconds))
    except (UpstreamError, HttpError, TimeoutError):
        return None
    finally:
        pool.abort("the reading is over")
    return reply.body if reply.status == 200 else None


class ConnectionPool:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        connect_seconds: float = CONNECT_SECONDS,
        *,
        verify: bool = True,
    ) -> None:
        """Every request carries `headers`."""
        parts = urlsplit(url)
        self.authority = parts.netloc.encode()
        self.busy: set[UpstreamConnection] = set()
        self.idle: dict[UpstreamConnection, None] = {}  # the most recently used one last
        self.unsent = Batch(UpstreamConnection.write)
        self.heard = 0.0  # when the server last sent anything
        self.progressed_at = 0.0  # when it last showed that it computes: by a stream, or as the owner found
        self.stalled_since = inf  # part of it has stood still since then, whatever the rest has done
        # Brings those up to date. With it, a request's timeout runs from the server's last progress.
        self.check_progress: Callable[[], asyncio.Task[None]] | None = None
        self._host = parts.hostname or ""
        self._tls = _tls_context(verify) if parts.scheme == "https" else None
        self._port = parts.port or (443 if self._tls else 80)
        self._connect_seconds = connect_seconds
        fixed = {"host": parts.netloc, "content-type": "application/json"}
        fixed |= {name.lower(): value for name, value in (headers or {}).items()}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fixed.items()).encode()

    async def request(
        self,
        line: bytes,
        headers: bytes,
        body: bytes,
        timeout: float,
        sink: StreamSink | None = None,
        patience: float = 0,
    ) -> HttpReply:
        """Sends `line`, such as `GET /health`. The server's progress buys up to `patience` timeouts."""
        message = _MESSAGE % (line, self._headers, headers, len(body), body)
        del body  # it may be large, and an answer may take minutes
        is_reused = bool(self.idle)
        connection = (
            self.idle.popitem()[0] if is_reused else await self._connect(timeout, UpstreamFault.UNREACHABLE)
        )
        while True:
            answer = connection.send(message, timeout, sink, patience)
            try:
                return await answer
            except UpstreamError:
                if not (is_reused and connection.was_stale):
                    raise
            except asyncio.CancelledError:
                if connection.answer is answer:
                    connection.close()  # which is how vLLM learns to abort
                elif not (answer.cancelled() or answer.exception()) and (task := asyncio.current_task()):
                    # The reply came too, and may hold something to give back: cancel at the next wait.
                    task.cancel()
                    return answer.result()
                raise
            is_reused = False
            connection = await self._connect(timeout, UpstreamFault.LOST)

    def sweep(self, now: float) -> None:
        for connection in [c for c in self.idle if c.deadline < now]:
            connection.close()
        for connection in [c for c in self.busy if c.deadline < now]:
            connection.expire()

    def abort(self, reason: str) -> None:
        """Fails every request in flight."""
        for connection in (*self.busy, *self.idle):
            connection.fail(UpstreamError(UpstreamFault.LOST, reason))

    async def _connect(self, timeout: float, fault: UpstreamFault) -> "UpstreamConnection":
        loop = asyncio.get_running_loop()
        connection = UpstreamConnection(self)
        try:
            connecting = loop.create_connection(lambda: connection, self._host, self._port, ssl=self._tls)
            await within(min(timeout, self._connect_seconds), connecting)
        except asyncio.CancelledError:
            connection.close()
            raise
        except OSError as error:
            if error.errno in _OUR_SHORTAGES:
                raise HttpError(503, "There are too many open sockets.", b"retry-after: 1\r\n") from None
            raise UpstreamError(fault, f"could not connect: {error}") from None
        if connection.parser is None:
            raise UpstreamError(fault, "it closed the connection at once")
        return connection


class UpstreamConnection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, pool: ConnectionPool) -> None:
        self.answer: asyncio.Future[HttpReply] | None = None
        self.parser: httptools.HttpResponseParser | None = None  # None unless it is open
        self.deadline = inf
        self.was_stale = False
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._reply = HttpReply()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # the parser's callback, with no Python frame
        self._sink: StreamSink | None = None
        self._sent = self._heard = self._timeout = self._patience = 0.0
        self._is_complete = self._is_framed = self._is_reusable = self._is_paused = False

    def send(
        self, message: bytes, timeout: float, sink: StreamSink | None, patience: float
    ) -> "asyncio.Future[HttpReply]":
        self.answer = answer = self._loop.create_future()
        self._reply = HttpReply()
        self._sink, self._patience, self._timeout = sink, patience, timeout
        self._is_complete = self._is_framed = self._is_reusable = False
        self._sent = self._heard = monotonic()
        self.deadline = self._sent + timeout
        self._pool.busy.add(self)
        self._pool.unsent.add(self, message)
        return answer

    def write(self, message: bytes) -> None:
        if self._transport.is_closing():
            self.connection_lost(None)
        else:
            self._transport.write(message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.parser = httptools.HttpResponseParser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.answer and self._reply.status and not self._is_framed and exc is None:
            self._complete()  # its body ran to the end of the connection
        elif self.parser:
            self.was_stale = not self._reply.status and monotonic() - self._sent < STALE_SECONDS
            self.fail(UpstreamError(UpstreamFault.LOST, "it closed the connection"))

    def data_received(self, data: bytes) -> None:
        if not self.answer or not self.parser:
            self.close()
            return
        self._pool.heard = now = monotonic()
        try:
            self.parser.feed_data(data)
            if self._reply.was_streamed and self._pieces and self._sink:
                timeout = self._sink.feed(b"".join(self._pieces))
                self._pieces.clear()
                if timeout:
                    self._timeout, self.deadline = timeout, now + timeout
                    self._heard = self._pool.progressed_at = now
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail(UpstreamError(UpstreamFault.ERROR, f"it sent malformed HTTP: {error}"))
        except UpstreamError as error:
            self.fail(error)
        else:
            if self._is_complete:
                self._complete()

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._reply.content_type = value
        elif name in (b"content-length", b"transfer-encoding"):
            self._is_framed = True
        elif name == TALLY_HEADER:
            self._reply.tally = value
        elif name in (b"retry-after", b"metadata"):  # the second describes embeddings sent as bytes
            self._reply.headers += b"%b: %b\r\n" % (name, value)

    def on_headers_complete(self) -> None:
        assert self.parser
        reply = self._reply
        reply.status = self.parser.get_status_code()
        if self._sink and self._sink.accepts(reply):
            reply.was_streamed = True
            self._sink.attach(self)

    def on_message_complete(self) -> None:
        assert self.parser
        self._is_complete = self._reply.status >= 200
        self._is_reusable = self.parser.should_keep_alive()

    def pause(self) -> None:
        self._is_paused = True
        self._transport.pause_reading()

    def resume(self) -> None:
        self._is_paused = False
        self._heard = monotonic()
        self.deadline = self._heard + self._timeout
        self._transport.resume_reading()

    def expire(self) -> None:
        if self._is_paused:  # the silence is the reader's doing
            return
        if self._patience and self._pool.check_progress:
            judge = partial(self._judge_silence, self.answer, self.deadline)
            self.deadline = inf
            self._pool.check_progress().add_done_callback(judge)
        else:
            self._time_out(UpstreamFault.SILENT)

    def fail(self, error: UpstreamError) -> None:
        if self.answer and not self.answer.done():
            self.answer.set_exception(error)
        self.close()

    def close(self) -> None:
        self._release()
        self._pool.idle.pop(self, None)
        if self.parser:
            self.parser = None
            self._transport.abort()

    def _judge_silence(self, answer: object, deadline: float, _: object) -> None:
        if self.answer is not answer or self.deadline != inf:  # it has spoken meanwhile
            return
        progressed_at = min(self._pool.progressed_at, self._pool.stalled_since)
        self.deadline = progressed_at + self._timeout
        if self.deadline <= deadline:
            self._time_out(UpstreamFault.SILENT)
        elif progressed_at - self._heard > self._patience * self._timeout:
            self._time_out(UpstreamFault.OVERDUE)

    def _time_out(self, fault: UpstreamFault) -> None:
        self.fail(UpstreamError(fault, f"it sent nothing for {self._timeout:g} s", 504))

    def _complete(self) -> None:
        if self.answer and not self.answer.done():
            self._reply.body = b"".join(self._pieces)
            self.answer.set_result(self._reply)
        if not self._is_reusable:
            self.close()
            return
        self._release()
        if self._is_paused:
            self.resume()
        self.deadline = self._pool.heard + IDLE_SECONDS
        self._pool.idle[self] = None

    def _release(self) -> None:
        if self._sink:
            self._sink.attach(None)
        self.answer = self._sink = None
        self._pieces.clear()
        self._pool.busy.discard(self)
