"""The side that faces clients: reads requests within limits, and answers them in order."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from math import inf
from operator import itemgetter
from time import monotonic
from typing import Any, Protocol, cast

import httptools

from pdctl.proxy.wire.batch import Batch
from pdctl.proxy.wire.errors import HttpError
from pdctl.proxy.wire.request import HttpRequest
from pdctl.units import KIB, format_size

MAX_HEAD = 64 * KIB
MAX_HEADERS = 200
SMALL_BODY = 64 * KIB
MIN_UPLOAD_RATE = KIB  # bytes a second, so that a trickle cannot hold a connection for ever
LINGER_SECONDS = 5
VALUE_BYTES = 16  # what a JSON value costs beyond its text, since a parsed one is far larger

Handler = Callable[[HttpRequest], Coroutine[Any, Any, None]]


class StreamSource(Protocol):
    """What feeds a streamed answer, and has to wait for a slow reader."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Acceptor(Protocol):
    def close(self) -> None: ...


@dataclass
class HttpServer:
    """A protocol factory. `handle` answers every request, also one that has a `refusal`."""

    handle: Handler
    screen: Callable[[HttpRequest], object]  # raises HttpError if a large body is not worth reading
    max_body: int
    upload_timeout: float = 10
    idle_timeout: float = 120  # for a connection that neither asks nor reads
    connections: set["ClientConnection"] = field(default_factory=set)
    handshakes: dict[asyncio.Task[None], float] = field(default_factory=dict)  # of TLS, with their starts
    keeps_alive: bool = True
    acceptor: Acceptor | None = None
    max_connections: int = sys.maxsize
    body_budget: int = sys.maxsize
    body_cost: int = 0  # of the large requests that are being read or answered
    unsent: Batch = field(default_factory=lambda: Batch(ClientConnection.flush))  # answers' ends

    def __call__(self) -> "ClientConnection":
        return ClientConnection(self)

    def sweep(self, now: float) -> None:
        """Enforces deadlines. One periodic pass is cheaper than a timer for each request."""
        for connection in [c for c in self.connections if c.deadline < now or c.read_deadline < now]:
            connection.expire(now)

    def make_room(self) -> None:
        """Drops the connections that have been idle for longest; many at once, since they need sorting."""
        count = len(self.connections) + len(self.handshakes)
        if count <= self.max_connections:
            return
        idle: list[tuple[float, Callable[[], object]]] = [
            *((each.idle_since, each.drop) for each in self.connections if not each.task),
            *((began, partial(self._end_handshake, task)) for task, began in self.handshakes.items()),
        ]
        for _, drop in sorted(idle, key=itemgetter(0))[
            : min(count - self.max_connections * 15 // 16, len(idle) - 1)
        ]:
            drop()

    def _end_handshake(self, task: asyncio.Task[None]) -> None:
        del self.handshakes[task]
        task.cancel()

    @property
    def has_unsent_data(self) -> bool:
        self.unsent.run()
        return any(connection.transport.get_write_buffer_size() for connection in self.connections)

    def close_idle(self, since: float) -> None:
        """Hangs up on clients that have had nothing to ask or read since then, so are not about to ask."""
        for connection in [c for c in self.connections if c.is_idle(since)]:
            connection.is_open = False
            connection.transport.close()

    def stop_accepting(self) -> None:
        """A client is told to reconnect with its next answer: hanging up on it would race its request."""
        self.keeps_alive = False
        if self.acceptor:
            self.acceptor.close()

    async def close(self) -> None:
        """Cancels the handlers, lets them tell their clients, and hangs up."""
        self.stop_accepting()
        tasks = [connection.task for connection in self.connections if connection.task]
        tasks += self.handshakes
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.unsent.run()
        for connection in list(self.connections):
            connection.is_open = False
            connection.transport.close()


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: HttpServer) -> None:
        self.is_open = False
        self.peer = "-"  # the client's address
        self.is_congested = False
        self.source: StreamSource | None = None
        self.deadline = monotonic() + server.idle_timeout  # for the client to send
        self.read_deadline = inf  # for the client to read
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._incoming: HttpRequest | None = None
        self._waiting: list[HttpRequest] = []
        self.task: asyncio.Task[None] | None = None
        self._body = bytearray()
        self._in_head = False
        self._head_size = 0
        self._undelivered = 0  # bytes that the parser may be hoarding
        self._began = monotonic()  # the last request, or else the connection
        self._cost = 0  # of its requests
        self._unsent = b""  # the last answer's end, until the loop's next turn

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.is_open = True
        if isinstance(address := transport.get_extra_info("peername"), tuple):
            self.peer = address[0]
        self._server.connections.add(self)
        self._server.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self._server.connections.discard(self)
        self._server.body_cost -= self._cost
        self._cost = 0
        self._body.clear()
        self._parser = self._incoming = None
        self._waiting.clear()
        if self.task:
            self.task.cancel()

    def eof_received(self) -> None:
        self.flush()
        self.is_open = False

    def pause_writing(self) -> None:
        self.is_congested = True
        self.read_deadline = monotonic() + self._server.idle_timeout
        if self.source:
            self.source.pause()

    def resume_writing(self) -> None:
        self.is_congested = False
        self.read_deadline = inf
        if self.source:
            self.source.resume()
        self._advance()

    def data_received(self, data: bytes) -> None:
        if self._unsent:
            self.flush()
        while data and self._parser:
            self._undelivered += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._refuse(
                    cause if isinstance(cause, HttpError) else HttpError(400, f"Malformed HTTP: {error}.")
                )
        if self._parser and self._undelivered > MAX_HEAD:
            self._refuse(_head_too_large())
        if self._incoming:
            earned = self._began + len(self._body) / MIN_UPLOAD_RATE
            self.deadline = min(monotonic(), earned) + self._server.upload_timeout
        self._advance()
        if self._waiting:  # pipelined requests wait in the kernel, not in our memory
            self.transport.pause_reading()

    def on_message_begin(self) -> None:
        self._incoming = HttpRequest(self)
        self._in_head = True
        self._head_size = 0
        self._began = monotonic()

    def on_url(self, url: bytes) -> None:
        assert self._incoming
        self._incoming.target += url
        self._head_size += len(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._incoming
        self._head_size += len(name) + len(value)
        if self._in_head:  # else it is a trailer, which must not pass for a header
            self._incoming.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        request, parser = self._incoming, self._parser
        assert request and parser
        headers = request.headers
        self._in_head = False
        self._undelivered = 0
        request.method = parser.get_method()
        request.path = request.target.partition(b"?")[0]
        request.is_modern = parser.get_http_version() == "1.1"
        request.keep_alive = parser.should_keep_alive() and self._server.keeps_alive
        if self._head_size > MAX_HEAD or len(headers) > MAX_HEADERS:
            raise _head_too_large()
        coding = headers.get(b"transfer-encoding")
        if coding is not None and (coding.strip().lower() != b"chunked" or not request.is_modern):
            raise HttpError(400, "The only Transfer-Encoding is `chunked`, in HTTP/1.1.")
        length = int(headers.get(b"content-length", 0))
        if length > self._server.max_body:
            raise self._body_too_large()
        if coding or length > SMALL_BODY or b"expect" in headers:
            self._server.screen(request)
            if length > SMALL_BODY:
                self._check_budget(request, length)
            asks = request.is_modern and headers.get(b"expect", b"").strip().lower() == b"100-continue"
            if asks and not (self.task or self._waiting or parser.should_upgrade()):
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        self._undelivered = 0
        self._body += data
        size = len(self._body)
        if size > self._server.max_body:
            raise self._body_too_large()
        if size > SMALL_BODY:
            self._charge(data)

    def on_message_complete(self) -> None:
        assert self._incoming and self._parser
        if self._parser.should_upgrade():
            return
        self._incoming.body = bytes(self._body)
        self._body.clear()
        self._waiting.append(self._incoming)
        self._incoming = None
        self._undelivered = 0
        self.deadline = inf

    def finish(self, request: HttpRequest, data: bytes) -> None:
        """Sends the end of an answer. From here on, a client that leaves cancels nothing."""
        self.task = self.source = None
        if request.cost:
            self._refund(request)
        if not self.is_open:
            return
        if request.keep_alive and not (self._incoming or self._waiting):  # so nothing can overtake it
            self._unsent = data
            self._server.unsent.add(self)
        else:
            self.transport.write(data)
        if request.keep_alive:
            if not self._incoming:
                self.deadline = monotonic() + self._server.idle_timeout
            if self._waiting:
                self._advance()
            return
        self.is_open = False
        self._parser = self._incoming = None
        self._waiting.clear()
        if request.refusal:
            # Closing with an upload unread would reset the connection, and the client would miss the error.
            if self.transport.can_write_eof():  # TLS can't
                self.transport.write_eof()
            self.transport.resume_reading()
            self.read_deadline = monotonic() + LINGER_SECONDS
        else:
            self.transport.close()
            self.read_deadline = monotonic() + self._server.idle_timeout
        self.deadline = inf

    def flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and self.is_open:
            self.transport.write(data)

    @property
    def idle_since(self) -> float:
        answered_at = self.deadline - self._server.idle_timeout
        return answered_at if self._began < answered_at < inf else self._began

    def drop(self) -> None:
        self.flush()
        self.is_open = False
        self._server.connections.discard(self)
        self.transport.abort()

    def is_idle(self, since: float) -> bool:
        is_busy = self.task or self._waiting or self._incoming or self.transport.get_write_buffer_size()
        return self.is_open and not is_busy and self.deadline - self._server.idle_timeout <= since

    def expire(self, now: float) -> None:
        if self.read_deadline < now:
            self.is_open = False
            self.transport.abort()
        elif self.task or self._waiting or self.is_congested:
            self.deadline = now + self._server.upload_timeout
        elif self._incoming:
            self._refuse(HttpError(408, "The request stalled before it was complete."))
            self._advance()
        else:
            self.is_open = False
            self.transport.close()
            self.deadline, self.read_deadline = inf, now + LINGER_SECONDS

    def _advance(self) -> None:
        if self._waiting and not self.task and not self.is_congested and self.is_open:
            self.task = self._loop.create_task(self._server.handle(self._waiting.pop(0)))
            if not self._waiting:
                self.transport.resume_reading()

    def _refuse(self, error: HttpError) -> None:
        request = self._incoming or HttpRequest(self)
        self._refund(request)
        request.refusal = error
        request.keep_alive = False
        self._waiting.append(request)
        self._parser = self._incoming = None
        self._body.clear()
        self.deadline = inf

    def _charge(self, data: bytes) -> None:
        """By what has arrived, so that a slow upload can't reserve what it has not sent."""
        request = self._incoming
        assert request
        new = data if request.cost else self._body
        cost = len(new) + VALUE_BYTES * sum(map(new.count, b",[{"))
        self._check_budget(request, cost)
        request.cost += cost
        self._cost += cost
        self._server.body_cost += cost

    def _check_budget(self, request: HttpRequest, more: int) -> None:
        """One request alone may have any cost."""
        server = self._server
        if server.body_cost > request.cost and server.body_cost + more > server.body_budget:
            raise HttpError(503, "Too many large requests are under way.", b"retry-after: 1\r\n")

    def _refund(self, request: HttpRequest) -> None:
        cost, request.cost = min(request.cost, self._cost), 0  # a lost connection has given all back
        self._cost -= cost
        self._server.body_cost -= cost

    def _decline_upgrade(self, rest: bytes) -> bytes:
        """Java's client offers h2c with every POST, and the parser then skips the body: parse it again."""
        request = self._incoming
        if not request or request.headers.pop(b"upgrade", None) is None:
            self._refuse(HttpError(405, "Tunnels are not supported."))
            return b""
        line = b"%b %b HTTP/1.%d\r\n" % (request.method, request.target, request.is_modern)
        headers = b"".join(b"%b: %b\r\n" % header for header in request.headers.items())
        self._parser = httptools.HttpRequestParser(self)
        return line + headers + b"\r\n" + rest

    def _body_too_large(self) -> HttpError:
        return HttpError(413, f"The request body is over the limit of {format_size(self._server.max_body)}.")


def _head_too_large() -> HttpError:
    return HttpError(431, f"The request has over {MAX_HEADERS} headers, or {format_size(MAX_HEAD)} of them.")
