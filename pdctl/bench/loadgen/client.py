"""A streaming HTTP client that does little more than stamp each chunk's arrival."""

from time import perf_counter
from typing import Any
from urllib.parse import quote, urlsplit

import orjson

from pdctl.bench.loadgen.request import RequestOutcome
from pdctl.bench.loadgen.server import BenchServer
from pdctl.proxy.wire.client import ConnectionPool, HttpReply
from pdctl.proxy.wire.errors import UpstreamError, UpstreamFault
from pdctl.proxy.wire.server import StreamSource
from pdctl.text import printable

LINGER_SECONDS = 1.0  # for the end of the body, which may follow [DONE] in a later packet
MAX_EVENT_BYTES = 2**22
CUT = "the stream was cut before its end"


def _describe(error: Any) -> str:
    """The message in an OpenAI-style error, or else the error as it is."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return " ".join(printable(str(error)[:300]).split())


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _text(choice: dict[str, Any]) -> str:
    """A model's reasoning is left out, as chat clients leave it out of the history."""
    text = choice.get("text") or (choice.get("delta") or {}).get("content")
    return text if isinstance(text, str) else ""


class EventReader:
    """Reads one reply into its outcome, as the connection pool's StreamSink."""

    def __init__(self, outcome: RequestOutcome, timeout: float) -> None:
        self.outcome = outcome
        self._timeout = timeout
        self._has_ended = False  # the outcome is final
        self._now = 0.0
        self._pending = b""
        self._finished = False  # a finish_reason came
        self._in_error_event = False

    def accepts(self, reply: HttpReply) -> bool:
        """Of any content type, since some proxies label their streams as JSON."""
        self.outcome.http_status = reply.status
        return reply.status >= 200

    def attach(self, source: StreamSource | None) -> None:
        """It reads at once, so it never has to hold the server back."""

    def feed(self, data: bytes) -> float:
        if self._has_ended:
            return 0
        self._now = perf_counter()
        self._pending += data
        if self.outcome.http_status == 200:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                if line:
                    self._line(line)
        if len(self._pending) > MAX_EVENT_BYTES:
            self._end("the reply has a line of over 4 MiB")
        if self.outcome.error:
            raise UpstreamError(UpstreamFault.ERROR, self.outcome.error)  # which hangs up
        return LINGER_SECONDS if self._has_ended else self._timeout

    def complete(self) -> None:
        if self.outcome.http_status != 200:
            try:
                error = orjson.loads(self._pending)
            except orjson.JSONDecodeError:
                error = self._pending.decode(errors="replace")
            self._end(f"HTTP {self.outcome.http_status}: {_describe(error)}")
        else:
            self._line(self._pending)
            self._end(CUT if self.outcome.chunks and not self._finished else "")

    def fail(self, error: UpstreamError) -> None:
        if error.fault is UpstreamFault.UNREACHABLE:
            self._end(str(error))
        elif error.fault is UpstreamFault.SILENT:
            self._end(f"nothing came for {self._timeout:g} s")
        elif error.fault is UpstreamFault.ERROR:
            self._end("the reply is not HTTP")
        elif self.outcome.http_status is None:
            self._end("the connection closed before any reply")
        elif self.outcome.http_status == 200:
            self._end(CUT)
        else:
            self.complete()

    def _end(self, error: str = "") -> None:
        if not self._has_ended:
            self._has_ended = True
            self.outcome.error = error or ("" if self.outcome.chunks else "the reply held no streamed token")

    def _line(self, line: bytes) -> None:
        if self._has_ended:
            return
        if not line.startswith(b"data:"):
            self._in_error_event |= line.startswith(b"event:") and line[6:].strip() == b"error"
            return
        data = line[5:].strip()
        if self._in_error_event:
            self._end(f"error event: {_describe(data.decode(errors='replace'))}")
        elif data == b"[DONE]":
            self._end()
        elif data:
            try:
                self._event(orjson.loads(data))
            except (orjson.JSONDecodeError, AttributeError, LookupError, TypeError):
                self._end("an event is not an OpenAI-style chunk")

    def _event(self, event: dict[str, Any]) -> None:
        if event.get("error") or event.get("object") == "error":
            self._end(f"error event: {_describe(event)}")
            return
        if choices := event.get("choices"):
            self.outcome.chunks.append(self._now)
            if self.outcome.answer is not None:
                self.outcome.answer.append(_text(choices[0]))
            if reason := choices[0].get("finish_reason"):
                self._finished = True
                if reason in ("abort", "error"):
                    self._end(f"the server ended the stream with finish_reason {reason}")
        if usage := event.get("usage"):
            self.outcome.prompt_tokens = _count(usage.get("prompt_tokens"))
            self.outcome.completion_tokens = _count(usage.get("completion_tokens"))
            details = usage.get("prompt_tokens_details") or {}
            self.outcome.cached_tokens = _count(details.get("cached_tokens")) or 0


class StreamClient:
    def __init__(self, server: BenchServer, timeout: float) -> None:
        self.pool = ConnectionPool(
            server.url, server.headers, connect_seconds=timeout, verify=server.checks_certificate
        )
        path = urlsplit(server.url + server.endpoint).path
        self._line = f"POST {quote(path, safe='/%:@')}".encode()
        self._timeout = timeout

    async def send(self, body: bytes, outcome: RequestOutcome) -> None:
        reader = EventReader(outcome, self._timeout)
        outcome.sent = perf_counter()
        try:
            await self.pool.request(self._line, b"", body, self._timeout, reader)
        except UpstreamError as error:
            reader.fail(error)
        else:
            reader.complete()
