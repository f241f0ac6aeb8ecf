"""One request's way through the engines: admission, then attempts until one gives the answer."""

import asyncio
from collections.abc import Container
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Literal

import orjson

from pdctl.proxy.request.body import Document, RequestBody
from pdctl.proxy.request.exchange import NO_SUCH_ROUTE, Exchange
from pdctl.proxy.request.generation import Generation
from pdctl.proxy.request.lease import give_back
from pdctl.proxy.request.lookups import find_response
from pdctl.proxy.request.prompt import BYTES_PER_TOKEN
from pdctl.proxy.request.relay import StreamRelay
from pdctl.proxy.request.replies import (
    check_answer,
    check_status,
    quotes_transfer,
    read_object,
    read_prefilled,
)
from pdctl.proxy.request.resume import CannotResumeError
from pdctl.proxy.request.routes import MESSAGES, RESPONSES, ApiRoute
from pdctl.proxy.request.stream import ClientStream
from pdctl.proxy.request.usage import cache_figures, counts_of, read_tally, with_figures
from pdctl.proxy.routing.admission import QUEUE_FULL, AdmissionQueue, overloaded, too_late
from pdctl.proxy.routing.clients import Client
from pdctl.proxy.routing.fair import Ticket
from pdctl.proxy.routing.quarantine import STRIKES
from pdctl.proxy.routing.router import without
from pdctl.proxy.upstreams.backlog import Backlog, PromptJob
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.upstreams.usage import Hold
from pdctl.proxy.wire.client import HttpReply
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

PATIENCE = 5  # so many of its timeouts, a request may wait on an engine that works on others

# How an attempt ended. If the request can have no answer, HttpError is raised instead.
AttemptOutcome = Literal[
    "answered",  # also by an engine's 4xx
    "engine_failed",
    "not_found",  # a 404, perhaps because the engine has just dropped an adapter
    "no_engine",
    "no_decode",  # the last one went while prefill worked
    "turned_away",  # from an engine's backlog, before it was sent
    "split_rejected",  # for something that the proxy added to the request
]


class Dispatch(Exchange):
    client: Client
    stream: ClientStream | None = None
    abandoned: Generation | None = None  # the engine's work that was cut short, and so has no usage
    _queue: AdmissionQueue
    _ticket: Ticket
    _generation: Generation  # the latest
    _allowance_taken: int  # in tokens
    _not_found: HttpReply
    _was_held = False
    _holder: Upstream | None = None  # of the stored response that the request continues
    _unfit: frozenset[str] = frozenset()  # deployments whose model can't give this answer
    # The deployment and fingerprint that began a broken stream, whose token ids mean nothing to another.
    _begun_by: tuple[str, str] | None = None
    _last_start: tuple[str, str] | None = None  # noted early, since an inner proxy's may change in mid-stream

    async def generate(self, route: ApiRoute) -> None:
        context, request, record = self.context, self.request, self.record
        body = RequestBody(route, request.body, self.caller)
        request.body = b""
        if context.quarantine.suspects:
            context.quarantine.check(body)
        group = context.upstreams.groups.by_model.get(body.model) or await self.find_model(body.model)
        if route is RESPONSES and (earlier := body.document.get("previous_response_id")):
            self._holder = (await find_response(self, earlier, body.model))[0]
        if not body.model or body.model in context.upstreams.groups.by_model:  # else it could be any text
            record.model = body.model or next((engine.deployment for engine in group.engines), "")
        queue = self._queue = context.admission[group.deployment]
        ticket = self._ticket = self._open_ticket(body)
        if body.is_stream:
            self.stream = ClientStream(request, body, record)
            context.keep_alive.watch(request, route)
        try:
            if not queue.try_enter(ticket, body):
                await queue.wait(ticket, body)
            context.metrics.queue_seconds.observe((now := monotonic()) - record.began)
            self._attempts.begin(body, now)
            if not context.quarantine.suspects:  # nearly every request ends here
                outcome = await self._attempt(body)
            else:
                outcome = await self._attempt_under_suspicion(body, body)
            if outcome != "answered":
                await self._retry_until_answered(body, outcome)
            if request.status == 200:
                if not (record.first_token_at or route.is_pooling):
                    record.first_token_at = monotonic()
                if record.retries or context.quarantine.suspects:
                    self._attempts.note_success()
        finally:
            context.keep_alive.streams.pop(request, None)
            self.settle()
            self.client.end(record.answer_tokens)
            queue.leave(ticket)
            record.count()

    def _open_ticket(self, body: RequestBody) -> Ticket:
        """Raises if the client is over a limit. Otherwise `settle` and `Client.end` must follow."""
        client, route, began = self.client, body.route, self.record.began
        prompt = body.size // BYTES_PER_TOKEN if body.is_batch or route.is_pooling else body.prompt.tokens
        answer = 0 if route.is_pooling else int(client.usual_answer)
        limit = body.document.get("max_completion_tokens") or body.document.get(route.limit_field)
        if type(limit) is int and 0 < limit < answer:
            answer = limit
        self._allowance_taken = prompt + answer
        self.request.reply_headers += client.begin(prompt + answer, is_anthropic=route is MESSAGES)
        return Ticket(self._queue.share_of(client), began, prompt, answer, self.context.clients.are_several)

    def settle(self) -> None:
        """Puts the engines' counts in place of what was charged before."""
        record, ticket = self.record, self._ticket
        ticket.answer, uncached = record.answer_tokens, ticket.uncached
        if record.prompt_tokens:
            ticket.prompt, uncached = record.prompt_tokens, record.prompt_tokens - record.cached_tokens
        elif not record.engines or 400 <= self.request.status < 500:  # nothing was computed
            ticket.prompt = uncached = 0
        ticket.charge(uncached)
        earlier, self._allowance_taken = self._allowance_taken, uncached + ticket.answer
        self.client.take_more(self._allowance_taken - earlier)

    async def _retry_until_answered(self, original: RequestBody, outcome: AttemptOutcome) -> None:
        body = original
        while True:
            match outcome:
                case "answered":
                    return
                case "engine_failed" if self.stream and self.request.is_answering:
                    self._begun_by = self._last_start
                    continuation = await self._resume(self.stream)
                    if continuation is None:
                        return
                    body = continuation
                case "no_engine":
                    await self._wait_for_engine()
                case "not_found":
                    if not (self._is_route_elsewhere(body) or await self._is_model_elsewhere(body.model)):
                        self.answer(self._not_found)
                        return
                case "split_rejected":
                    body.can_split = False  # so the client gets the error that its own request earns
                case "engine_failed" | "no_decode" | "turned_away":
                    pass  # the router chooses again
            outcome = await self._attempt_under_suspicion(body, original)

    async def _attempt_under_suspicion(self, body: RequestBody, original: RequestBody) -> AttemptOutcome:
        quarantine, timeout = self.context.quarantine, self.context.settings.first_token_timeout
        release = await quarantine.isolate(original, timeout) if quarantine.suspects else None
        if release is None:
            return await self._attempt(body)

        def end_turn() -> None:
            self._attempts.is_isolated = False
            release()

        self._attempts.is_isolated = True
        if self.stream and quarantine.check(original) == STRIKES:
            self.stream.on_first_token = end_turn
        try:
            outcome = await self._attempt(body)
            if outcome == "engine_failed" and (trial := self.record.engines[-1].health.state.trial):
                await asyncio.wait([trial])  # or the next in turn would be blamed for this death
            return outcome
        finally:
            end_turn()
            if self.stream:
                self.stream.on_first_token = None

    async def _attempt(self, body: RequestBody) -> AttemptOutcome:
        context, record, ticket, now = self.context, self.record, self._ticket, monotonic()
        avoid: Container[Upstream] = self._attempts.avoided
        if self._holder:
            avoid = {*self._attempts.avoided, *(set(context.upstreams.engines.values()) - {self._holder})}
        elif self._unfit:
            unfit = (each for each in context.upstreams.engines.values() if each.deployment in self._unfit)
            avoid = {*self._attempts.avoided, *unfit}
        within = self._begun_by and context.upstreams.groups.of_fingerprint(*self._begun_by, body.model)
        choice = context.router.choose(body, avoid, record.began, now, within, ticket.share)
        if choice is None:
            return "no_engine"
        mode, engine, tokens = choice
        if ticket.is_shared and (body.is_batch or body.route.is_pooling):
            tokens = ticket.prompt  # the router weighs one prompt at most
        backlog, job, is_split = engine.backlog, PromptJob(body.prompt, tokens, ticket), mode == "split"
        if backlog.tokens and not record.mode:
            self._refuse_if_late(backlog, job, now, may_overtake=is_split)
        record.mode = mode
        try:
            if not (is_split or tokens):
                return await self._decode(engine, body, None)
            may_wait = backlog.tokens and (is_split or (ticket.is_shared and engine.health.is_usable))
            if not (may_wait and backlog.must_hold(job, now)):
                backlog.start(job, now)
            elif not await self._wait_for_turn(engine, job, body):
                return "turned_away"
            if is_split:
                return await self._prefill_then_decode(engine, body, job, now)
            return await self._decode(engine, body, job)
        except UpstreamError as error:
            if self.stream and self.stream.is_done:
                return "answered"
            self._note_failure(error)
            return "engine_failed"

    def _refuse_if_late(self, backlog: Backlog, job: PromptJob, now: float, *, may_overtake: bool) -> None:
        timeout = self.context.settings.first_token_timeout
        if not backlog.held.items and (backlog.tokens + job.tokens) * backlog.token_seconds <= timeout:
            return
        wait = backlog.least_wait(job, now, may_overtake=may_overtake)
        seconds = wait + job.tokens * backlog.token_seconds
        if wait and seconds > timeout:  # with nothing ahead of it, coming back later would not help
            raise too_late(seconds, timeout, min(wait, seconds - timeout))

    async def _wait_for_turn(self, engine: Upstream, job: PromptJob, body: RequestBody) -> bool:
        """Whether the job has started on this engine. Either way, the request then holds its place."""
        admission, timeout = self._queue, self.context.settings.first_token_timeout
        ticket, backlog, is_first = self._ticket, engine.backlog, not self.record.engines
        # Only once, or it could go back and forth between the two queues for ever.
        steps_aside, self._was_held = is_first and not self._was_held, True
        has_started = False
        backlog.hold(job)
        try:
            if steps_aside:
                admission.step_aside(ticket, body)
            left = self.context.upstreams.deadline(ticket.arrived) - monotonic()
            await asyncio.wait([ticket.turn], timeout=left if is_first else timeout)
            if ticket.is_evicted or not ticket.turn.done():
                reason = f"No engine had room for the prompt within {timeout:g} s."
                wait = backlog.remaining(monotonic()) * backlog.token_seconds
                raise overloaded(QUEUE_FULL if ticket.is_evicted else reason, wait)
            has_place = admission.step_back(ticket, body)
            has_started = has_place and ticket.turn.result() and engine.health.is_usable
        finally:
            if not has_started:
                backlog.finish(job)
        if not has_place:
            await admission.wait(ticket, body)
        return has_started

    async def _prefill_then_decode(
        self, prefill: Upstream, body: RequestBody, job: PromptJob, began: float
    ) -> AttemptOutcome:
        context, backlog = self.context, prefill.backlog
        settings, metrics = context.settings, context.metrics
        hold, is_computed = None, False
        # Once it has a token, a stream outlives a failing decode only if it can be resumed.
        offers_token = self.stream is not None and self.stream.asks_for_ids
        try:
            self.record.engines.append(prefill)
            self.record.enter("prefill")
            hold = prefill.usage.hold("request")
            reply = await prefill.pool.request(
                body.route.line,
                self.headers,
                body.prefill_body(prefill.connector, offers_token=offers_token),
                settings.first_token_timeout,
                None,
                PATIENCE,
            )
            if reply.status == 200:
                prefilled = read_prefilled(reply, keeps_ids=body.can_reuse_tokens)
                is_computed = True
        finally:
            if hold:
                hold.release()
            backlog.finish(job, is_timed=is_computed)
        if not is_computed:
            # With tools, the engine may have tried to parse its one token as a call.
            may_be_parse_error = reply.status == 400 and bool(body.document.get("tools"))
            return self._conclude(reply, blames_split=may_be_parse_error or quotes_transfer(reply))
        prefill.pool.progressed_at = now = monotonic()
        prefill.cache.add(body.prompt)
        metrics.prefill_seconds.observe(now - began)
        if not self.record.prompt_tokens:  # else it found cached what this request has computed
            prompt, cached, _ = counts_of(prefilled.get("usage"))
            self.record.note_prompt(prompt, sum(read_tally(reply.tally)[1:3]) if reply.tally else cached)
        handle = prefilled.get("kv_transfer_params")
        has_handle = bool(handle) and type(handle) is dict
        decode = context.router.pick_decode(body, prefill, self._attempts.avoided, now, has_handle=has_handle)
        if not has_handle:
            metrics.totals["missing_handles"] += 1
            self.record.mode = "unsplittable"
            if not decode:
                return "no_decode"
            decode.backlog.start(job, now)
            return await self._decode(decode, body, job)
        lease = prefill.usage.hold("lease")
        try:
            if not decode:
                return "no_decode"
            metrics.totals["handovers"] += 1
            outcome = await self._decode(decode, body, None, prefilled, lease)
            if outcome in ("answered", "not_found"):  # decode frees the blocks on a rejection too
                lease.release()
            return outcome
        finally:
            if lease.is_held:
                lease.release()
                give_back(
                    context, prefill, prefilled["kv_transfer_params"], self.headers, self.record.engines[-1]
                )

    async def _decode(
        self,
        engine: Upstream,
        body: RequestBody,
        job: PromptJob | None,
        prefilled: Document | None = None,
        lease: Hold | None = None,
    ) -> AttemptOutcome:
        """Has one engine generate the answer. Without prefill's reply, the prompt is its `job` too."""
        settings, stream = self.context.settings, self.stream
        total, figures = 0, None
        if prefilled:
            figures = cache_figures(prefilled)
            if prefilled["prompt_token_ids"] and self.record.prompt_tokens:
                total = self.record.prompt_tokens + body.answer_limit
        # Given token ids, vLLM skips its check on length, so it gets them only for lengths it has passed.
        reuses, wants_ids = 0 < total <= engine.proven_tokens, bool(stream and stream.asks_for_ids)
        if stream and not self.request.is_answering:
            stream.cache_figures, self._last_start = figures, (engine.deployment, engine.fingerprint)
        if job and not (stream or body.route.is_pooling):
            engine.backlog.lose_sight_of(job, monotonic())
        generation = self._generation = Generation(engine, body, self.record, job, lease)
        # Token ids tell the answer's length, and prefill or an earlier engine has told the prompt's.
        adds_usage = body.is_stream and not (wants_ids and self.record.prompt_tokens) and body.omits_usage
        is_early = prefilled is not None and "first_token" in prefilled["kv_transfer_params"]
        gap_timeout = settings.token_gap_timeout
        relay = StreamRelay(stream, gap_timeout, generation, is_early, adds_usage) if stream else None
        patience = PATIENCE if stream else inf  # an unstreamed answer is silent until it is whole
        self.record.engines.append(engine)
        self.record.enter("decode" if not stream else "transfer" if prefilled else "prefill")
        try:
            reply = await engine.pool.request(
                body.route.line,
                self.headers,
                body.decode_body(
                    prefilled, reuse_tokens=reuses, with_token_ids=wants_ids, with_usage=adds_usage
                ),
                settings.first_token_timeout,
                relay,
                patience,
            )
            if reply.status == 200 and not reply.was_streamed:
                check_answer(reply)
                engine.pool.progressed_at = engine.pool.heard
                generation.note_whole_answer(reply)
                if figures:
                    reply.body = with_figures(reply.body, figures)
        except asyncio.CancelledError:
            self.abandoned = generation
            raise
        finally:
            generation.end()
        if total > engine.proven_tokens and reply.status == 200:
            engine.proven_tokens = total
        if reply.status != 200:
            return self._conclude(reply, blames_split=prefilled is not None and quotes_transfer(reply))
        if not reply.was_streamed:
            self.answer(reply)
        elif not (stream and stream.is_done):
            raise UpstreamError(UpstreamFault.ERROR, "it ended a stream early")
        return "answered"

    def _conclude(self, reply: HttpReply, *, blames_split: bool) -> AttemptOutcome:
        """Deals with any status but 200."""
        check_status(reply)
        if reply.status == 404:
            self._not_found = reply
            return "not_found"
        if blames_split and not self.request.is_answering:
            return "split_rejected"
        self.answer(reply)
        return "answered"

    def _is_route_elsewhere(self, body: RequestBody) -> bool:
        """After a 404: whether the request may have meant another deployment, with another kind of model."""
        groups = self.context.upstreams.groups
        if self._not_found.body != NO_SUCH_ROUTE or not groups.has_several or self._holder:
            return False
        self._unfit |= {self.record.engines[-1].deployment}
        return any(group.deployment not in self._unfit for group in groups.choices.get(body.model, ()))

    async def _is_model_elsewhere(self, model: str) -> bool:
        """After a 404: whether that engine has dropped a model which others still have."""
        upstreams, engine = self.context.upstreams, self.record.engines[-1]
        if not model or model not in upstreams.groups.by_model or self._holder:
            return False
        await upstreams.read_listing_anew(engine)
        choices = upstreams.groups.choices.get(model, [])
        return bool(choices) and all(engine not in group.usable for group in choices)

    async def _resume(self, stream: ClientStream) -> RequestBody | None:
        """The request that continues a broken stream, or None if the stream lacked only its end."""
        transcript = stream.transcript
        try:
            if transcript is None or not stream.can_resume:
                raise CannotResumeError("its state cannot be rebuilt from token ids")
            if transcript.is_finished:
                stream.end(transcript.closing_events(stream.cache_figures or {}))
                return None
            was_resumed = transcript.resumed_at is not None
            continuation = await transcript.continuation(partial(self._ask_for_object, stream.body.model))
        except CannotResumeError as reason:
            self.abandoned = None if transcript and stream.can_resume else self._generation  # ids are exact
            raise HttpError(502, f"The engine failed, and this stream cannot be resumed: {reason}.") from None
        self.context.metrics.totals["resumes"] += not was_resumed
        self.record.answer_tokens = transcript.resumed_at or 0  # half a character is generated again
        return continuation

    async def _ask_for_object(self, model: str, route: ApiRoute, document: Document | None) -> Document:
        """Asks an engine of the model that began the stream, since another has its own tokenizer."""
        assert self._begun_by
        data, timeout = orjson.dumps(document) if document else b"", self.context.settings.token_gap_timeout
        while True:
            group = self.context.upstreams.groups.of_fingerprint(*self._begun_by, model)
            if engines := without(self._attempts.avoided, group.usable + group.draining):
                break
            await self._wait_for_engine()
        for engine in engines:
            with suppress(UpstreamError):
                return read_object(await engine.pool.request(route.line, self.headers, data, timeout))
        raise CannotResumeError(f"{route.path} failed")
