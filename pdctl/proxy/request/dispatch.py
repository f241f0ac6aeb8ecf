"""One request's way through the engines: the hand-over, retries and resumption."""

from functools import partial
from time import monotonic

import orjson

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.attempts import Attempts
from pdctl.proxy.request.body import Document, RequestBody, parse_body
from pdctl.proxy.request.lease import PrefillLease
from pdctl.proxy.request.replies import (
    check_status,
    clean_answer,
    clean_rejection,
    quotes_transfer,
    read_object,
)
from pdctl.proxy.request.resume import CannotResumeError
from pdctl.proxy.request.routes import ApiRoute
from pdctl.proxy.request.stream import StreamRelay
from pdctl.proxy.routing.router import least_loaded, without
from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.client import HttpReply
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault
from pdctl.proxy.wire.request import HttpRequest


class Dispatch:
    def __init__(self, context: ProxyContext, request: HttpRequest, headers: bytes, began: float) -> None:
        self.mode = ""
        self.engines: list[Upstream] = []  # every one that was asked, in order
        self.relay: StreamRelay | None = None
        self.attempts = Attempts(context, headers)
        self._context = context
        self._request = request
        self._headers = headers
        self._began = began
        self._is_counted = False

    async def pass_through(self, route: ApiRoute) -> None:
        body = parse_body(self._request.body)[1] if route.method == b"POST" else b""
        self._answer(await self._ask_any(route, body))

    async def generate(self, route: ApiRoute) -> None:
        context, request = self._context, self._request
        body = RequestBody(route, request.body)
        request.body = b""
        if body.is_stream:
            self.relay = StreamRelay(request, body, context.settings.token_gap_timeout)
        if not context.admission.try_enter():
            await context.admission.wait(body.size)
        context.metrics.queue_seconds.observe(monotonic() - self._began)
        if self.relay:  # the engine may end its reply later, and a client may scrape at once
            self.relay.on_done = self._count
        try:
            while not await self._attempt(body):
                if self.relay and request.status:
                    continuation = await self._recover(self.relay)
                    if continuation is None:
                        break
                    body = continuation
            if request.status == 200 and self.attempts.suspects:
                self.attempts.convict_suspects()
        finally:
            context.admission.leave()
            self._count()

    async def _attempt(self, body: RequestBody) -> bool:
        """True if the client has its answer. Raises HttpError if there will be none."""
        context = self._context
        mode, engines = context.router.choose_mode(body, self.attempts.suspects)
        if not engines:
            await self._wait_for_engine()
            return False
        self.mode = mode
        try:
            if mode == "split":
                return await self._hand_over(body, engines)
            return await self._finish_on(least_loaded(engines), body, None)
        except UpstreamError as error:
            if self.relay and self.relay.is_done:
                return True
            self._note_failure(error)
            return False

    async def _hand_over(self, body: RequestBody, prefills: list[Upstream]) -> bool:
        context = self._context
        prefill, tokens = context.router.pick_prefill(prefills, body)
        settings, began = context.settings, monotonic()
        self.engines.append(prefill)
        prefill.in_flight += 1
        prefill.queued_tokens += tokens
        try:
            reply = await prefill.pool.request(
                body.route.line,
                self._headers,
                body.prefill_body(settings.connector),
                settings.first_token_timeout,
            )
        finally:
            prefill.in_flight -= 1
            prefill.queued_tokens -= tokens
        if reply.status != 200:
            return self._conclude(body, reply, was_altered=True)
        context.metrics.prefill_seconds.observe(monotonic() - began)
        prefilled = read_object(reply)
        handle = prefilled.get("kv_transfer_params")
        decodes = without(self.attempts.suspects, context.upstreams.decodes)
        if not (handle and type(handle) is dict):
            context.metrics.totals["missing_handles"] += 1
            self.mode = "unsplittable"
            return bool(decodes) and await self._finish_on(least_loaded(decodes), body, None)
        lease = PrefillLease(context, prefill, handle, self._headers)
        try:
            if not decodes:
                return False
            context.metrics.totals["handovers"] += 1
            if self.relay:
                self.relay.on_first_token = lease.settle
            is_answered = await self._finish_on(least_loaded(decodes), body, prefilled)
            if is_answered:  # also by a rejection, on which decode frees the blocks
                lease.settle()
            return is_answered
        finally:
            lease.release(self.engines[-1])

    async def _finish_on(self, engine: Upstream, body: RequestBody, prefilled: Document | None) -> bool:
        settings, relay = self._context.settings, self.relay
        # Given token ids, vLLM skips its check on length, so it gets them only for lengths it has passed.
        total = body.total_tokens(prefilled) if prefilled else 0
        data = body.decode_body(
            prefilled,
            reuse_tokens=0 < total <= engine.proven_tokens,
            with_token_ids=bool(relay and relay.asks_for_ids),
        )
        progress_check = None if relay else partial(probes.is_generating, engine, settings.token_gap_timeout)
        self.engines.append(engine)
        engine.in_flight += 1
        try:
            reply = await engine.pool.request(
                body.route.line, self._headers, data, settings.first_token_timeout, relay, progress_check
            )
        finally:
            engine.in_flight -= 1
        if total > engine.proven_tokens and reply.status == 200:
            engine.proven_tokens = total
        if not reply.was_streamed:
            return self._conclude(body, reply, was_altered=prefilled is not None)
        if not (relay and relay.is_done):
            raise UpstreamError(UpstreamFault.ERROR, "it ended a stream early")
        return True

    def _conclude(self, body: RequestBody, reply: HttpReply, *, was_altered: bool) -> bool:
        check_status(reply)
        if self._request.status:
            raise HttpError(502, "The engine failed, and no other would continue the stream.")
        if reply.status != 200 and was_altered and quotes_transfer(reply):
            body.can_split = False  # so the client gets the error that its own request earns
            return False
        self._answer(reply)
        return True

    def _answer(self, reply: HttpReply) -> None:
        body = clean_answer(reply) if reply.status == 200 else clean_rejection(reply, self.engines[-1])
        headers = b"retry-after: %b\r\n" % reply.retry_after if reply.retry_after else b""
        self._request.respond(reply.status, body, reply.content_type, headers)

    async def _recover(self, relay: StreamRelay) -> RequestBody | None:
        """The request that continues a broken stream, or None if the stream lacked only its end."""
        transcript = relay.transcript
        try:
            if transcript is None or not relay.can_resume:
                raise CannotResumeError("its state cannot be rebuilt from token ids")
            if transcript.is_finished:
                relay.end(transcript.closing_events())
                return None
            was_resumed = transcript.resumed_at is not None
            body = await transcript.continuation(self._ask_for_object)
        except CannotResumeError as reason:
            raise HttpError(502, f"The engine failed, and this stream cannot be resumed: {reason}.") from None
        self._context.metrics.totals["resumes"] += not was_resumed
        return body

    async def _ask_for_object(self, route: ApiRoute, document: Document | None) -> Document:
        reply = await self._ask_any(route, orjson.dumps(document) if document else b"")
        try:
            return read_object(reply)
        except UpstreamError as error:
            raise CannotResumeError(f"{route.path} failed") from error

    async def _ask_any(self, route: ApiRoute, body: bytes) -> HttpReply:
        upstreams, timeout = self._context.upstreams, self._context.settings.token_gap_timeout
        while True:
            engines = without(
                self.attempts.suspects, upstreams.decodes + upstreams.unified + upstreams.prefills
            )
            if not engines:
                await self._wait_for_engine()
                continue
            engine = least_loaded(engines)
            self.engines.append(engine)
            engine.in_flight += 1
            try:
                reply = await engine.pool.request(route.line, self._headers, body, timeout)
                check_status(reply)
                return reply
            except UpstreamError as error:
                self._note_failure(error)
            finally:
                engine.in_flight -= 1

    async def _wait_for_engine(self) -> None:
        if not await self._context.upstreams.wait_for_comeback():
            raise self.attempts.no_engine_left()

    def _note_failure(self, error: UpstreamError) -> None:
        self.attempts.record(self.engines[-1], error)
        self._context.metrics.totals["retries"] += 1

    def _count(self) -> None:
        if self._is_counted:
            return
        self._is_counted = True
        if self.relay:
            self.relay.on_done = None  # a cycle would wait for the garbage collector
        metrics = self._context.metrics
        if self.mode:
            metrics.routed[self.mode] += 1
            metrics.totals["fallbacks"] += self.mode == "fallback"
        if self._request.status == 200:
            first_token_at = (self.relay and self.relay.first_token_at) or monotonic()
            metrics.first_token_seconds.observe(first_token_at - self._began)
