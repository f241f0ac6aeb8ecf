"""Which web pages may call the proxy."""

from collections.abc import Collection, Iterable

from pdctl.proxy.routing.clients import HEADER_NAMES
from pdctl.proxy.wire.errors import HttpError
from pdctl.proxy.wire.request import HttpRequest
from pdctl.proxy.wire.server import Handler

_PREFLIGHT = b"access-control-allow-methods: GET, POST\r\naccess-control-max-age: 600\r\n"
_EXPOSED = (
    b"access-control-expose-headers: x-request-id, server-timing, retry-after, x-should-retry, "
    b"metadata, %b\r\n" % HEADER_NAMES
)
_FOREIGN = "This origin is not among the proxy's allowed origins."


def check_origin(request: HttpRequest, origins: Collection[str]) -> None:
    """A browser sends a plain POST without a preflight. The proxy has no pages, so every page is foreign."""
    origin = request.headers[b"origin"].strip().decode(errors="replace")
    if request.method == b"POST" and origin not in origins and "*" not in origins:
        raise HttpError(403, _FOREIGN)


def with_cors(handle: Handler, origins: Iterable[str]) -> Handler:
    """Errors carry the headers too, or a page could not read them. No cookies are involved."""
    allowed = {origin.encode() for origin in origins}

    async def handle_with_cors(request: HttpRequest) -> None:
        headers = request.headers
        origin = b"*" if b"*" in allowed else headers.get(b"origin", b"").strip()
        request.reply_headers = b"vary: origin\r\n"
        if origin in allowed:
            request.reply_headers += b"access-control-allow-origin: %b\r\n%b" % (origin, _EXPOSED)
        if request.method != b"OPTIONS" or b"access-control-request-method" not in headers or request.refusal:
            await handle(request)
        elif origin in allowed:  # a preflight, which browsers send without the API key
            request.respond(200, b"", b"text/plain", _PREFLIGHT + _grants(headers))
        else:
            request.refuse(HttpError(403, _FOREIGN))

    return handle_with_cors


def _grants(headers: dict[bytes, bytes]) -> bytes:
    """Any header may be sent: each client has its own, and the proxy passes on only those it knows."""
    grants = b""
    if names := headers.get(b"access-control-request-headers"):
        grants += b"access-control-allow-headers: %b\r\n" % names
    if b"access-control-request-private-network" in headers:  # a public page that calls a local proxy
        grants += b"access-control-allow-private-network: true\r\n"
    return grants
