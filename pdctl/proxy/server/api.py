"""The front door: who may ask for what, the proxy's own routes, and the record of each request."""

import asyncio
import hmac
import itertools
import re
import secrets
import traceback
from time import monotonic

import orjson
from prometheus_client import CONTENT_TYPE_LATEST

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.dispatch import Dispatch
from pdctl.proxy.request.routes import ROUTES, ApiRoute
from pdctl.proxy.wire.errors import HttpError
from pdctl.proxy.wire.request import HttpRequest

_OWN_PATHS = (b"/health", b"/livez", b"/metrics")  # open to probes and scrapers, as vLLM's are
_FORWARDED = frozenset(
    (b"authorization", b"x-api-key", b"anthropic-version", b"anthropic-beta", b"traceparent", b"tracestate")
)
_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_OUTCOMES = {200: "ok", 429: "overloaded", 503: "unavailable"}


class PublicApi:
    def __init__(self, context: ProxyContext, api_key: str | None) -> None:
        self._context = context
        self._api_key = api_key.encode() if api_key else None
        self._id_prefix = secrets.token_hex(10).encode()
        self._serials = itertools.count()

    def screen(self, request: HttpRequest) -> ApiRoute:
        """The request's route, if it may go to an engine. This needs only its head."""
        if self._api_key and not _presents(request, self._api_key):
            raise HttpError(401, "The API key is missing or wrong.", b"www-authenticate: Bearer\r\n")
        route = ROUTES.get(request.path)
        if route is None:
            raise HttpError(404, "The proxy does not serve this path.")
        if request.method != route.method:
            raise HttpError(405, f"This path takes {route.method.decode()}.", b"allow: %b\r\n" % route.method)
        if self._context.is_draining:
            request.keep_alive = False
            raise HttpError(503, "The proxy is shutting down.", b"retry-after: 1\r\n")
        if request.headers.get(b"content-encoding", b"identity") != b"identity":
            raise HttpError(415, "Compressed bodies are not supported.")
        return route

    async def handle(self, request: HttpRequest) -> None:
        path = request.path
        if path in _OWN_PATHS and request.method in (b"GET", b"HEAD") and not request.refusal:
            self._answer_own(request, path)
            return
        context, began = self._context, monotonic()
        request_id, headers = self._identify(request)
        dispatch = Dispatch(context, request, headers, began)
        outcome = ""
        context.in_flight += 1
        try:
            if request.refusal:
                raise request.refusal
            route = self.screen(request)
            await (dispatch.generate(route) if route.prompt_field else dispatch.pass_through(route))
        except HttpError as error:
            outcome = _fail(request, dispatch, error)
        except asyncio.CancelledError:
            outcome = "cancelled"
            if request.connection.is_open:
                outcome = _fail(request, dispatch, HttpError(503, "The proxy is shutting down."))
        except Exception:
            context.log.write(f"error: {traceback.format_exc()}")
            outcome = _fail(request, dispatch, HttpError(500, "The proxy failed. Its log says why."))
        context.in_flight -= 1
        status = request.status
        outcome = outcome or _OUTCOMES.get(status) or ("client_error" if status < 500 else "error")
        label = path.decode() if path in ROUTES else "other"
        context.metrics.requests[label, outcome] += 1
        engines = ",".join([engine.name for engine in dispatch.engines])
        context.log.write(
            f"id={request_id.decode()} route={label} status={status} outcome={outcome} "
            f"mode={dispatch.mode or '-'} engines={engines or '-'} "
            f"retries={dispatch.attempts.failures} ms={int((monotonic() - began) * 1000)}"
        )

    def _identify(self, request: HttpRequest) -> tuple[bytes, bytes]:
        """The request's id, and the headers that engines get."""
        request_id = request.headers.get(b"x-request-id")
        if not (request_id and _REQUEST_ID.fullmatch(request_id)):
            request_id = b"%b%012x" % (self._id_prefix, next(self._serials))
        request.reply_headers = headers = b"x-request-id: %b\r\n" % request_id
        for name in _FORWARDED.intersection(request.headers):
            headers += b"%b: %b\r\n" % (name, request.headers[name])
        return request_id, headers

    def _answer_own(self, request: HttpRequest, path: bytes) -> None:
        context, upstreams = self._context, self._context.upstreams
        if path == b"/metrics":
            request.respond(200, context.metrics.render(), CONTENT_TYPE_LATEST.encode())
        elif path == b"/livez":
            request.respond(200, b'{"status":"alive"}')
        else:
            if context.is_draining or not upstreams.can_serve:
                status, state = 503, "draining" if context.is_draining else "unavailable"
            else:
                status, state = 200, "degraded" if upstreams.is_degraded else "ok"
            usable = {
                "prefill": len(upstreams.prefills),
                "decode": len(upstreams.decodes),
                "unified": len(upstreams.unified),
            }
            request.respond(status, orjson.dumps({"status": state, "engines": usable}))


def _presents(request: HttpRequest, key: bytes) -> bool:
    scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
    is_bearer = scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), key)
    return is_bearer or hmac.compare_digest(request.headers.get(b"x-api-key", b"").strip(), key)


def _fail(request: HttpRequest, dispatch: Dispatch, error: HttpError) -> str:
    """Tells the client, and returns the outcome if the status does not show it."""
    if not request.status:
        request.refuse(error)
    elif dispatch.relay and not dispatch.relay.is_done:
        dispatch.relay.end_with_error(error)
        return "interrupted"
    return ""
