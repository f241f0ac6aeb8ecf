"""One request's way through the engines: the hand-over, retries and resumption."""

from functools import partial
from time import monotonic

import orjson

from pdctl.proxy.context import Context
from pdctl.proxy.request.attempts import Attempts
from pdctl.proxy.request.body import Document, Job, parse_body
from pdctl.proxy.request.lease import Lease
from pdctl.proxy.request.replies import (
    check_status,
    clean_answer,
    clean_rejection,
    quotes_handover,
    read_object,
)
from pdctl.proxy.request.resume import CannotResumeError
from pdctl.proxy.request.routes import Route
from pdctl.proxy.request.stream import Relay
from pdctl.proxy.routing.router import least_loaded, without
from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.table import Engine
from pdctl.proxy.wire.client import Reply
from pdctl.proxy.wire.errors import Fault, HttpError, UpstreamError
from pdctl.proxy.wire.request import Request


class Exchange:
    def __init__(self, context: Context, request: Request, headers: bytes, began: float) -> None:
        self.mode = ""
        self.engines: list[Engine] = []  # every one that was asked, in order
        self.relay: Relay | None = None
        self.attempts = Attempts(context, headers)
        self._context = context
        self._request = request
        self._headers = headers
        self._began = began
        self._is_counted = False

    async def pass_through(self, route: Route) -> None:
        body = parse_body(self._request.body)[1] if route.method == b"POST" else b""
        self._answer(await self._ask_any(route, body))

    async def generate(self, route: Route) -> None:
        context, request = self._context, self._request
        job = Job(route, request.body)
        request.body = b""
        if job.is_stream:
            self.relay = Relay(request, job, context.settings.token_gap_timeout)
        if not context.gate.try_enter():
            await context.gate.wait(job.size)
        context.metrics.queue_seconds.observe(monotonic() - self._began)
        if self.relay:  # the engine may end its reply later, and a client may scrape at once
            self.relay.on_done = self._count
        try:
            while not await self._attempt(job):
                if self.relay and request.status:
                    continuation = await self._recover(self.relay)
                    if continuation is None:
                        break
                    job = continuation
            if request.status == 200 and self.attempts.suspects:
                self.attempts.convict_suspects()
        finally:
            context.gate.leave()
            self._count()

    async def _attempt(self, job: Job) -> bool:
        """True if the client has its answer. Raises HttpError if there will be none."""
        context = self._context
        mode, engines = context.router.choose_mode(job, self.attempts.suspects)
        if not engines:
            await self._wait_for_engine()
            return False
        self.mode = mode
        try:
            if mode == "split":
                return await self._hand_over(job, engines)
            return await self._finish_on(least_loaded(engines), job, None)
        except UpstreamError as error:
            if self.relay and self.relay.is_done:
                return True
            self._note_failure(error)
            return False

    async def _hand_over(self, job: Job, prefills: list[Engine]) -> bool:
        context = self._context
        prefill, tokens = context.router.pick_prefill(prefills, job)
        settings, began = context.settings, monotonic()
        self.engines.append(prefill)
        prefill.in_flight += 1
        prefill.queued_tokens += tokens
        try:
            reply = await prefill.pool.request(
                job.route.line,
                self._headers,
                job.prefill_body(settings.connector),
                settings.first_token_timeout,
            )
        finally:
            prefill.in_flight -= 1
            prefill.queued_tokens -= tokens
        if reply.status != 200:
            return self._conclude(job, reply, was_altered=True)
        context.metrics.prefill_seconds.observe(monotonic() - began)
        prefilled = read_object(reply)
        handle = prefilled.get("kv_transfer_params")
        decodes = without(self.attempts.suspects, context.fleet.decodes)
        if not (handle and type(handle) is dict):
            context.metrics.totals["missing_handles"] += 1
            self.mode = "unsplittable"
            return bool(decodes) and await self._finish_on(least_loaded(decodes), job, None)
        lease = Lease(context, prefill, handle, self._headers)
        try:
            if not decodes:
                return False
            context.metrics.totals["handovers"] += 1
            if self.relay:
                self.relay.on_first_token = lease.settle
            is_answered = await self._finish_on(least_loaded(decodes), job, prefilled)
            if is_answered:  # also by a rejection, on which decode frees the blocks
                lease.settle()
            return is_answered
        finally:
            lease.release(self.engines[-1])

    async def _finish_on(self, engine: Engine, job: Job, prefilled: Document | None) -> bool:
        settings, relay = self._context.settings, self.relay
        # Given token ids, vLLM skips its check on length, so it gets them only for lengths it has passed.
        total = job.total_tokens(prefilled) if prefilled else 0
        body = job.decode_body(
            prefilled,
            reuse_tokens=0 < total <= engine.proven_tokens,
            with_token_ids=bool(relay and relay.asks_for_ids),
        )
        reprieve = None if relay else partial(probes.is_generating, engine, settings.token_gap_timeout)
        self.engines.append(engine)
        engine.in_flight += 1
        try:
            reply = await engine.pool.request(
                job.route.line, self._headers, body, settings.first_token_timeout, relay, reprieve
            )
        finally:
            engine.in_flight -= 1
        if total > engine.proven_tokens and reply.status == 200:
            engine.proven_tokens = total
        if not reply.was_streamed:
            return self._conclude(job, reply, was_altered=prefilled is not None)
        if not (relay and relay.is_done):
            raise UpstreamError(Fault.ERROR, "it ended a stream early")
        return True

    def _conclude(self, job: Job, reply: Reply, *, was_altered: bool) -> bool:
        check_status(reply)
        if self._request.status:
            raise HttpError(502, "The engine failed, and no other would continue the stream.")
        if reply.status != 200 and was_altered and quotes_handover(reply):
            job.can_split = False  # so the client gets the error that its own request earns
            return False
        self._answer(reply)
        return True

    def _answer(self, reply: Reply) -> None:
        body = clean_answer(reply) if reply.status == 200 else clean_rejection(reply, self.engines[-1])
        headers = b"retry-after: %b\r\n" % reply.retry_after if reply.retry_after else b""
        self._request.respond(reply.status, body, reply.content_type, headers)

    async def _recover(self, relay: Relay) -> Job | None:
        """The request that continues a broken stream, or None if the stream lacked only its end."""
        transcript = relay.transcript
        try:
            if transcript is None or not relay.can_resume:
                raise CannotResumeError("its state cannot be rebuilt from token ids")
            if transcript.is_finished:
                relay.end(transcript.closing_events())
                return None
            was_resumed = transcript.resumed_at is not None
            job = await transcript.continuation(self._ask_for_object)
        except CannotResumeError as reason:
            raise HttpError(502, f"The engine failed, and this stream cannot be resumed: {reason}.") from None
        self._context.metrics.totals["resumes"] += not was_resumed
        return job

    async def _ask_for_object(self, route: Route, document: Document | None) -> Document:
        reply = await self._ask_any(route, orjson.dumps(document) if document else b"")
        try:
            return read_object(reply)
        except UpstreamError as error:
            raise CannotResumeError(f"{route.path} failed") from error

    async def _ask_any(self, route: Route, body: bytes) -> Reply:
        fleet, timeout = self._context.fleet, self._context.settings.token_gap_timeout
        while True:
            engines = without(self.attempts.suspects, fleet.decodes + fleet.unified + fleet.prefills)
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
        if not await self._context.fleet.wait_for_comeback():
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
