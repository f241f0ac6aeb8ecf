"""Keeps a silent stream alive through clients' and gateways' idle limits."""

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

    def __init__(self) -> None:
        self.streams: dict[HttpRequest, ApiRoute] = {}

    def watch(self, request: HttpRequest, route: ApiRoute) -> None:
        if NO_KEEP_ALIVE not in request.headers:
            self.streams[request], request.sent_at = route, monotonic()

    def sweep(self, now: float, interval: float) -> None:
        """One periodic pass is cheaper than a timer for each stream."""
        for request, route in self.streams.items() if interval else ():
            # A finished one's connection may be on the next request.
            if now - request.sent_at >= interval and not request.is_finished:
                request.write_events(_event(request, route))


def _event(request: HttpRequest, route: ApiRoute) -> bytes:
    if route is MESSAGES:
        return _PING
    # Codex counts only events, while OpenAI's SDKs refuse any event before `response.created`.
    return _CODEX_EVENT if route is RESPONSES and is_codex(request) else _COMMENT


def is_codex(request: HttpRequest) -> bool:
    """Its programs and editor plugins name themselves in this header."""
    return b"originator" in request.headers
