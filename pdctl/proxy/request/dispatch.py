"""One request's way through the engines: admission, then attempts until one gives the answer."""

import asyncio
from functools import partial
from time import monotonic
from typing import Literal

import orjson

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.attempts import Attempts
from pdctl.proxy.request.body import Document, RequestBody, parse_body
from pdctl.proxy.request.lease import PrefillLease
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.request.relay import StreamRelay
from pdctl.proxy.request.replies import (
    check_status,
    clean_answer,
    clean_rejection,
    quotes_transfer,
    read_object,
)
from pdctl.proxy.request.resume import CannotResumeError
from pdctl.proxy.request.routes import ApiRoute
from pdctl.proxy.request.stream import ClientStream
from pdctl.proxy.routing.router import least_loaded, without
from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.client import HttpReply, ProgressCheck
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault
from pdctl.proxy.wire.request import HttpRequest

# How an attempt ended. If the request can have no answer, HttpError is raised instead.
AttemptOutcome = Literal[
    "answered",  # also by an engine's 4xx
    "engine_failed",
    "no_engine",
    "no_decode",  # the last one went while prefill worked
    "split_rejected",  # for something that the proxy added to the request
]


class Dispatch:
    def __init__(self, context: ProxyContext, request: HttpRequest, request_id: str, headers: bytes) -> None:
        self.record = RequestRecord(context.metrics)
        self.stream: ClientStream | None = None
        self._attempts = Attempts(context, request_id, headers)
        self._context = context
        self._request = request
        self._headers = headers

    async def pass_through(self, route: ApiRoute) -> None:
        data = parse_body(self._request.body)[1] if route.method == b"POST" else b""
        self._answer(await self._ask_any(route, data))

    async def generate(self, route: ApiRoute) -> None:
        context, request, record = self._context, self._request, self.record
        body = RequestBody(route, request.body)
        request.body = b""
        if context.quarantine.suspects:
            context.quarantine.check(body)
        if body.is_stream:
            self.stream = ClientStream(request, body, record)
        if not context.admission.try_enter():
            await context.admission.wait(body.size)
        try:
            context.metrics.queue_seconds.observe(monotonic() - record.began)
            self._attempts.begin(body)
            await self._attempt_until_answered(body)
            if request.status == 200:
                record.first_token_at = record.first_token_at or monotonic()
                self._attempts.note_success()
        finally:
            context.admission.leave()
            record.count()

    async def _attempt_until_answered(self, original: RequestBody) -> None:
        context, body = self._context, original
        quarantine, timeout = context.quarantine, context.settings.first_token_timeout
        while True:
            if quarantine.suspects and await quarantine.isolate(original, timeout):
                outcome = await self._attempt_in_isolation(body)
            else:
                outcome = await self._attempt(body)
            match outcome:
                case "answered":
                    return
                case "engine_failed" if self.stream and self._request.is_head_sent:
                    continuation = await self._resume(self.stream)
                    if continuation is None:
                        return
                    body = continuation
                case "no_engine":
                    await self._wait_for_engine()
                case "split_rejected":
                    body.can_split = False  # so the client gets the error that its own request earns
                case "engine_failed" | "no_decode":
                    pass  # the router chooses again

    async def _attempt_in_isolation(self, body: RequestBody) -> AttemptOutcome:
        self._attempts.is_isolated = True
        try:
            outcome = await self._attempt(body)
            if outcome == "engine_failed" and (trial := self.record.engines[-1].trial):
                await asyncio.wait([trial])  # or the next in turn would be blamed for this death
            return outcome
        finally:
            self._attempts.is_isolated = False
            self._context.quarantine.end_isolation()

    async def _attempt(self, body: RequestBody) -> AttemptOutcome:
        mode, engines = self._context.router.choose_mode(body, self._attempts.avoided)
        if not engines:
            return "no_engine"
        self.record.mode = mode
        try:
            if mode == "split":
                return await self._prefill_then_decode(body, engines)
            return await self._decode(least_loaded(engines), body)
        except UpstreamError as error:
            if self.stream and self.stream.is_done:
                return "answered"
            self._note_failure(error)
            return "engine_failed"

    async def _prefill_then_decode(self, body: RequestBody, prefills: list[Upstream]) -> AttemptOutcome:
        context, began = self._context, monotonic()
        settings, metrics = context.settings, context.metrics
        prefill, tokens = context.router.pick_prefill(prefills, body)
        reply = await self._send(
            prefill, body.route, body.prefill_body(settings.connector), settings.first_token_timeout, tokens
        )
        if reply.status != 200:
            return self._conclude(reply, was_altered=True)
        metrics.prefill_seconds.observe(monotonic() - began)
        prefilled = read_object(reply)
        handle = prefilled.get("kv_transfer_params")
        decodes = without(self._attempts.avoided, context.upstreams.decodes)
        if not (handle and type(handle) is dict):
            metrics.totals["missing_handles"] += 1
            self.record.mode = "unsplittable"
            return await self._decode(least_loaded(decodes), body) if decodes else "no_decode"
        lease = PrefillLease(context, prefill, handle, self._headers)
        try:
            if not decodes:
                return "no_decode"
            metrics.totals["handovers"] += 1
            outcome = await self._decode(least_loaded(decodes), body, prefilled, lease)
            if outcome == "answered":  # decode frees the blocks on a rejection too
                lease.settle()
            return outcome
        finally:
            lease.release(self.record.engines[-1])

    async def _decode(
        self,
        engine: Upstream,
        body: RequestBody,
        prefilled: Document | None = None,
        lease: PrefillLease | None = None,
    ) -> AttemptOutcome:
        """Has one engine generate the answer. Without prefill's reply, it computes the prompt too."""
        settings, stream = self._context.settings, self.stream
        # Given token ids, vLLM skips its check on length, so it gets them only for lengths it has passed.
        total = body.total_tokens(prefilled) if prefilled else 0
        data = body.decode_body(
            prefilled,
            reuse_tokens=0 < total <= engine.proven_tokens,
            with_token_ids=bool(stream and stream.asks_for_ids),
        )
        relay = StreamRelay(stream, settings.token_gap_timeout, lease) if stream else None
        check = None if stream else partial(probes.is_generating, engine, settings.token_gap_timeout)
        reply = await self._send(engine, body.route, data, settings.first_token_timeout, 0, relay, check)
        if total > engine.proven_tokens and reply.status == 200:
            engine.proven_tokens = total
        if not reply.was_streamed:
            return self._conclude(reply, was_altered=prefilled is not None)
        if not (stream and stream.is_done):
            raise UpstreamError(UpstreamFault.ERROR, "it ended a stream early")
        return "answered"

    async def _send(
        self,
        engine: Upstream,
        route: ApiRoute,
        data: bytes,
        timeout: float,
        prompt_tokens: int = 0,
        relay: StreamRelay | None = None,
        progress_check: ProgressCheck | None = None,
    ) -> HttpReply:
        self.record.engines.append(engine)
        engine.add_work(prompt_tokens)
        try:
            return await engine.pool.request(route.line, self._headers, data, timeout, relay, progress_check)
        finally:
            engine.remove_work(prompt_tokens)

    def _conclude(self, reply: HttpReply, *, was_altered: bool) -> AttemptOutcome:
        check_status(reply)
        if self._request.is_head_sent:
            raise HttpError(502, "The engine failed, and no other would continue the stream.")
        if reply.status != 200 and was_altered and quotes_transfer(reply):
            return "split_rejected"
        self._answer(reply)
        return "answered"

    def _answer(self, reply: HttpReply) -> None:
        data = clean_answer(reply) if reply.status == 200 else clean_rejection(reply, self.record.engines[-1])
        headers = b"retry-after: %b\r\n" % reply.retry_after if reply.retry_after else b""
        self._request.respond(reply.status, data, reply.content_type, headers)

    async def _resume(self, stream: ClientStream) -> RequestBody | None:
        """The request that continues a broken stream, or None if the stream lacked only its end."""
        transcript = stream.transcript
        try:
            if transcript is None or not stream.can_resume:
                raise CannotResumeError("its state cannot be rebuilt from token ids")
            if transcript.is_finished:
                stream.end(transcript.closing_events())
                return None
            was_resumed = transcript.resumed_at is not None
            continuation = await transcript.continuation(self._ask_for_object)
        except CannotResumeError as reason:
            raise HttpError(502, f"The engine failed, and this stream cannot be resumed: {reason}.") from None
        self._context.metrics.totals["resumes"] += not was_resumed
        return continuation

    async def _ask_for_object(self, route: ApiRoute, document: Document | None) -> Document:
        reply = await self._ask_any(route, orjson.dumps(document) if document else b"")
        try:
            return read_object(reply)
        except UpstreamError as error:
            raise CannotResumeError(f"{route.path} failed") from error

    async def _ask_any(self, route: ApiRoute, data: bytes) -> HttpReply:
        table, timeout = self._context.upstreams, self._context.settings.token_gap_timeout
        while True:
            engines = without(self._attempts.avoided, table.decodes + table.unified + table.prefills)
            if not engines:
                await self._wait_for_engine()
                continue
            try:
                reply = await self._send(least_loaded(engines), route, data, timeout)
                check_status(reply)
                return reply
            except UpstreamError as error:
                self._note_failure(error)

    async def _wait_for_engine(self) -> None:
        if not await self._context.upstreams.wait_for_comeback():
            raise self._attempts.no_engine_left()

    def _note_failure(self, error: UpstreamError) -> None:
        self.record.retries += 1
        self._attempts.note_failure(self.record.engines[-1], error)
        self._context.metrics.totals["retries"] += 1
