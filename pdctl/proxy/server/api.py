"""The public API: who may ask for what, the proxy's own routes, and each request's outcome."""

import asyncio
import itertools
import re
import secrets
import traceback

import orjson
from prometheus_client import CONTENT_TYPE_LATEST

from pdctl.connector import tally
from pdctl.proxy.callers import Caller
from pdctl.proxy.context import ProxyContext
from pdctl.proxy.engine_metrics import MetricsPage
from pdctl.proxy.request.dispatch import Dispatch
from pdctl.proxy.request.keep_alive import NO_KEEP_ALIVE
from pdctl.proxy.request.lookups import look_up
from pdctl.proxy.request.routes import ROUTES, ApiRoute, route_with_id
from pdctl.proxy.request.stream import ClientStream
from pdctl.proxy.server.cors import check_origin
from pdctl.proxy.wire.batch import Batch
from pdctl.proxy.wire.errors import HttpError, QuarantinedError
from pdctl.proxy.wire.request import HttpRequest

METRICS_SECONDS = 0.5  # that a scrape waits for the engines' own counters
# Open to probes and scrapers, as vLLM's are.
_OWN_PATHS = frozenset((b"/health", b"/livez", b"/metrics", b"/metrics/engines"))
_FORWARDED = frozenset(
    b"anthropic-version anthropic-beta traceparent tracestate x-session-id x-vllm-priority".split()
)
_FORWARDED_WITH_KEYS = _FORWARDED | {b"authorization", b"x-api-key"}
_NO_KEEP_ALIVE_HEADER = NO_KEEP_ALIVE + b": 1\r\n"
_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_OUTCOMES = {200: "ok", 429: "overloaded", 503: "unavailable"}


class PublicApi:
    def __init__(self, context: ProxyContext, max_requests: int) -> None:
        self._context = context
        self._max_requests = max_requests
        self._engine_metrics = MetricsPage(context.upstreams)
        self._id_prefix = secrets.token_hex(10).encode()
        self._serials = itertools.count()
        self._ended = Batch(self._report)

    def screen(self, request: HttpRequest) -> None:
        """Raises if the request may not go to an engine. This needs only its head."""
        if self._context.keys:
            _identify_key(request, self._context.keys)
        self._route_of(request)

    def _route_of(self, request: HttpRequest) -> ApiRoute:
        context = self._context
        route = ROUTES.get(request.path) or route_with_id(request.path)
        if route is None:
            raise HttpError(404, "The proxy does not serve this path.")
        if request.method != route.method:
            raise HttpError(405, f"This path takes {route.method.decode()}.", b"allow: %b\r\n" % route.method)
        if b"origin" in request.headers:
            check_origin(request, context.settings.allowed_origins or ())
        if context.is_draining or context.in_flight > self._max_requests:
            request.keep_alive = False
            reason = (
                "is shutting down"
                if context.is_draining
                else "has too few file descriptors for more requests"
            )
            raise HttpError(503, f"The proxy {reason}.", b"retry-after: 1\r\n")
        if request.headers.get(b"content-encoding", b"identity") != b"identity":
            raise HttpError(415, "Compressed bodies are not supported.")
        return route

    async def handle(self, request: HttpRequest) -> None:
        path = request.path
        if path in _OWN_PATHS and request.method in (b"GET", b"HEAD") and not request.refusal:
            await self._answer_own(request, path)
            return
        context = self._context
        request_id, headers = self._identify(request)
        dispatch = Dispatch(context, request, request_id, headers)
        record = dispatch.record
        context.in_flight += 1
        try:
            if request.refusal:
                raise request.refusal
            if context.keys:
                dispatch.caller = _identify_key(request, context.keys)
                record.client = dispatch.caller.shown
            dispatch.client = context.clients.of_caller[dispatch.caller]
            route = self._route_of(request)
            if route.prompt_field:
                record.computes = True
                context.under_way.add(record)
                request.timing = record.server_timing
            if dispatch.caller and not dispatch.caller.secret:
                await dispatch.caller.prepare()
            await (dispatch.generate(route) if record.computes else look_up(dispatch, route))
            outcome = "ok" if request.status == 200 else _outcome_of(request.status)
        except HttpError as error:
            outcome = _fail(request, dispatch.stream, error)
        except asyncio.CancelledError:
            outcome = "cancelled"
            if request.connection.is_open:
                outcome = _fail(request, dispatch.stream, HttpError(503, "The proxy is shutting down."))
        except Exception:
            context.log.write(f"error: {traceback.format_exc()}")
            outcome = _fail(request, dispatch.stream, HttpError(500, "The proxy failed. Its log says why."))
        finally:
            context.in_flight -= 1
        known = ROUTES.get(path) or route_with_id(path)
        label = known.path if known else "other"
        context.metrics.requests[label, outcome] += 1
        record.enter(record.stage)  # which adds up its time
        if dispatch.abandoned and context.has_engine_key:  # pdctl's middleware comes with the key
            asking = context.spawn(dispatch.abandoned.ask_for_tally(headers))
            asking.add_done_callback(lambda _: dispatch.settle())
            asking.add_done_callback(lambda _: self._report(dispatch, label, outcome))
        else:
            self._ended.add(dispatch, label, outcome)

    def _report(self, dispatch: Dispatch, route: str, outcome: str) -> None:
        context, request, record = self._context, dispatch.request, dispatch.record
        if context.activity:
            context.activity.end(record)
        context.under_way.discard(record)
        if record.computes and context.usage:
            context.usage.note(record, has_failed=outcome not in ("ok", "cancelled"))
        context.log.write(
            f"id={record.id} route={route} status={request.status} outcome={outcome} {record.summary()} "
            f"peer={request.connection.peer}{dispatch.caller.label if dispatch.caller else ''}"
        )

    def _identify(self, request: HttpRequest) -> tuple[str, bytes]:
        """The request's id, and the headers that engines get."""
        own_id, theirs = b"%b%012x" % (self._id_prefix, next(self._serials)), request.headers
        request_id = theirs.get(b"x-request-id")
        if not (request_id and _REQUEST_ID.fullmatch(request_id)):
            request_id = own_id
        headers = b"x-request-id: %b\r\n" % request_id
        request.reply_headers += headers
        headers += _NO_KEEP_ALIVE_HEADER
        forwarded = _FORWARDED_WITH_KEYS
        if self._context.has_engine_key:
            forwarded = _FORWARDED
            headers += b"%b%b: %b\r\n" % (self._context.upstreams.own_headers, tally.HEADER, own_id)
        for name in theirs:
            if name in forwarded:
                headers += b"%b: %b\r\n" % (name, theirs[name])
        return request_id.decode(), headers

    async def _answer_own(self, request: HttpRequest, path: bytes) -> None:
        context, upstreams = self._context, self._context.upstreams
        if path == b"/metrics":
            await upstreams.read_metrics(METRICS_SECONDS)
            request.respond(200, context.metrics.render(), CONTENT_TYPE_LATEST.encode())
        elif path == b"/metrics/engines":
            request.respond(200, await self._engine_metrics.render(), CONTENT_TYPE_LATEST.encode())
        elif path == b"/livez":
            request.respond(200, b'{"status":"alive"}')
        else:
            if context.is_draining or not upstreams.can_serve:
                status, state = 503, "draining" if context.is_draining else "unavailable"
            elif upstreams.is_unproven:
                status, state = 503, "proving"
            else:
                status, state = 200, "degraded" if upstreams.is_degraded else "ok"
            everyone = upstreams.groups.everyone
            usable = {
                "prefill": len(everyone.prefills),
                "decode": len(everyone.decodes),
                "unified": len(everyone.unified),
            }
            request.respond(status, orjson.dumps({"status": state, "engines": usable}))


def _identify_key(request: HttpRequest, callers: dict[bytes, Caller]) -> Caller:
    scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
    caller = callers.get(token.strip()) if scheme.lower() == b"bearer" else None
    if caller := caller or callers.get(request.headers.get(b"x-api-key", b"").strip()):
        return caller
    raise HttpError(401, "The API key is missing or wrong.", b"www-authenticate: Bearer\r\n")


def _outcome_of(status: int) -> str:
    return _OUTCOMES.get(status) or ("client_error" if status < 500 else "error")


def _fail(request: HttpRequest, stream: ClientStream | None, error: HttpError) -> str:
    """Tells the client, and returns the outcome."""
    if not request.status:
        request.refuse(error)
    elif stream and not request.is_finished:
        had_begun = request.is_answering
        stream.end_with_error(error)
        if had_begun:
            return "interrupted"
        request.status = error.status  # it had only keep-alives, so it counts like any other refusal
    return "quarantined" if isinstance(error, QuarantinedError) else _outcome_of(request.status)
