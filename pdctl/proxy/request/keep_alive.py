"""Keeps a silent stream alive through clients' and gateways' idle limits."""

import asyncio
from time import monotonic

from pdctl.proxy.request.routes import MESSAGES, RESPONSES, ApiRoute
from pdctl.proxy.wire.request import HttpRequest

# An outer proxy sends its own keep-alives, and needs an inner one's true status.
NO_KEEP_ALIVE = b"x-pdctl-no-keep-alive"

_COMMENT = b": keep-alive\n\n"
_PING = b'event: ping\ndata: {"type":"ping"}\n\n'
_CODEX_EVENT = b'event: keepalive\ndata: {"type":"keepalive"}\n\n'


class KeepAlive:
    """The first one fixes the status at 200, so it waits a whole interval for a quick error."""

    def __init__(self, request: HttpRequest, route: ApiRoute, interval: float) -> None:
        self._request, self._route, self._interval = request, route, interval
        self._timer: asyncio.TimerHandle | None = None
        if interval and NO_KEEP_ALIVE not in request.headers:
            self._timer = asyncio.get_running_loop().call_later(interval, self._check)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        request = self._request
        if request.is_finished:  # its connection may be on the next request
            return
        left = request.sent_at + self._interval - monotonic()
        if left <= 0:
            request.write_events(self._event())
            left = self._interval
        self._timer = asyncio.get_running_loop().call_later(left, self._check)

    def _event(self) -> bytes:
        if self._route is MESSAGES:
            return _PING
        # Codex counts only events, while OpenAI's SDKs refuse any event before `response.created`.
        return _CODEX_EVENT if self._route is RESPONSES and is_codex(self._request) else _COMMENT


def is_codex(request: HttpRequest) -> bool:
    """Its programs and editor plugins name themselves in this header."""
    return b"originator" in request.headers
