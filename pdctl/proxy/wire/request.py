"""One client request, and the means to answer it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from time import monotonic
from typing import TYPE_CHECKING

from pdctl.proxy.wire.errors import HttpError

if TYPE_CHECKING:
    from pdctl.proxy.wire.server import ClientConnection

JSON = b"application/json"
_STATUS_LINES = {each.value: b"HTTP/1.1 %d %b\r\n" % (each, each.phrase.encode()) for each in HTTPStatus}
_STREAM_HEADERS = (
    b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n"
    b"x-accel-buffering: no\r\n"  # or nginx holds events back
)


@dataclass(eq=False, repr=False, slots=True)
class HttpRequest:
    connection: "ClientConnection"
    method: bytes = b""
    target: bytes = b""
    path: bytes = b""  # the target without its query
    headers: dict[bytes, bytes] = field(default_factory=dict)  # names in lower case
    body: bytes = b""
    cost: int = 0  # its share of the budget for large bodies
    is_modern: bool = True  # HTTP/1.1, which has chunks
    keep_alive: bool = False
    refusal: HttpError | None = None  # why it was not read to its end
    reply_headers: bytes = b""
    timing: Callable[[], bytes] = bytes  # gives a header at the moment that the head is sent
    is_answering: bool = False  # the client has a part of the answer, so no retry can go unseen
    is_finished: bool = False
    status: int = 0  # once the client has it, which a keep-alive brings about ahead of the answer
    sent_at: float = 0.0  # a stream's last write

    def respond(self, status: int, body: bytes, content_type: bytes = JSON, headers: bytes = b"") -> None:
        head = self._head(
            status, b"content-type: %b\r\ncontent-length: %d\r\n%b" % (content_type, len(body), headers)
        )
        self.is_answering = self.is_finished = True
        self.connection.finish(self, head if self.method == b"HEAD" else head + body)

    def refuse(self, error: HttpError) -> None:
        self.respond(error.status, error.body, JSON, error.headers)

    def send_events(self, events: bytes, *, last: bool = False) -> None:
        """Part of the answer."""
        self.write_events(events, last)
        self.is_answering = True

    def write_events(self, events: bytes, last: bool = False) -> None:
        """Part of an event stream, in one write: a system call costs more than all else in a chunk."""
        self.sent_at = monotonic()
        if self.is_modern:
            events = b"%x\r\n%b\r\n%b" % (len(events), events, b"0\r\n\r\n" if last else b"")
        if not self.status:
            self.keep_alive &= self.is_modern
            framing = b"transfer-encoding: chunked\r\n" if self.is_modern else b""
            events = self._head(200, _STREAM_HEADERS + framing) + events
        if last:
            self.is_finished = True
            self.connection.finish(self, events)
        elif self.connection.is_open:
            self.connection.transport.write(events)

    def _head(self, status: int, headers: bytes) -> bytes:
        self.status = status
        if not self.keep_alive:
            headers += b"connection: close\r\n"
        elif not self.is_modern:
            headers += b"connection: keep-alive\r\n"
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        return b"".join((line, headers, self.reply_headers, self.timing(), b"\r\n"))
