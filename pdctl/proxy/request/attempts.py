"""One request's failed attempts: who is to blame, and whether to try again."""

import asyncio
from functools import partial
from time import monotonic

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.routing.quarantine import EngineDeath
from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

MAX_DEATHS = 2
MAX_ERRORS = 6
MAX_FAILURES = 200  # unreachable engines cost nothing to try, and a cluster may lose many at once


class Attempts:
    """A 5xx may be the request's own fault, and one bad request must not take every engine out.

    So the engine is only avoided at first. It is ejected when another one serves the request, or
    when it also fails a trial request.
    """

    def __init__(self, context: ProxyContext, request_id: str, headers: bytes) -> None:
        self.avoided: dict[Upstream, UpstreamError] = {}
        self.is_isolated = False  # the current attempt, by the quarantine
        self._context = context
        self._request_id = request_id
        self._headers = headers
        self._body: RequestBody | None = None  # what a death counts against
        self._began = 0.0
        self._failures = self._deaths = 0
        self._was_overdue = False

    def begin(self, body: RequestBody) -> None:
        self._body, self._began = body, monotonic()

    def note_failure(self, engine: Upstream, error: UpstreamError) -> None:
        """Raises if the request should not be tried again."""
        fault, upstreams = error.fault, self._context.upstreams
        if fault is UpstreamFault.OVERDUE:
            if self._was_overdue:
                raise HttpError(error.status, "The engines are working, but did not get to this request.")
            self._was_overdue = True
            return
        if engine.draining:  # it was to be stopped anyway, so this counts against nobody
            if fault is not UpstreamFault.ERROR:
                upstreams.eject(engine, str(error), needs_trial=fault is UpstreamFault.SILENT)
            return
        self._failures += 1
        if fault is UpstreamFault.UNREACHABLE:
            upstreams.eject(engine, str(error))
        elif fault is UpstreamFault.ERROR:
            self._note_error(engine, error)
        else:
            self._note_death(engine, error)
        if len(self.avoided) >= MAX_ERRORS or self._failures >= MAX_FAILURES:
            raise self.no_engine_left()

    def note_success(self) -> None:
        if self._body and self._context.quarantine.suspects:
            self._context.quarantine.clear(self._body)
        self._body = None
        for engine, error in self.avoided.items():
            self._context.upstreams.eject(engine, str(error), needs_trial=True)

    def no_engine_left(self) -> HttpError:
        for error in self.avoided.values():
            return HttpError(
                error.status, "Every engine that was tried failed on this request. Their logs say why."
            )
        return HttpError(503, "No engine is available.", b"retry-after: 5\r\n")

    def _note_death(self, engine: Upstream, error: UpstreamError) -> None:
        context, is_silent = self._context, error.fault is UpstreamFault.SILENT
        if is_silent:
            engine.trial_headers = self._headers
        context.upstreams.eject(engine, str(error), needs_trial=is_silent, may_return=not is_silent)
        death = self._witness(engine)
        if self._body:
            context.quarantine.strike(self._body, death)
            context.quarantine.check(self._body)
        self._deaths += 1
        if self._deaths >= MAX_DEATHS:
            raise HttpError(error.status, "Two engines died on this request, so it was not tried again.")

    def _note_error(self, engine: Upstream, error: UpstreamError) -> None:
        self.avoided[engine] = error
        engine.trial_headers = self._headers
        death = self._witness(engine)
        if engine.trial is None:
            engine.needs_trial = True
            engine.trial = self._context.spawn(self._try_out(engine, error))
        engine.trial.add_done_callback(partial(self._judge_error, death))

    def _judge_error(self, death: EngineDeath, trial: asyncio.Task[bool]) -> None:
        """A 5xx from an engine that then computes nothing was a death too."""
        if self._body and not trial.cancelled() and not trial.result():
            self._context.quarantine.strike(self._body, death)

    def _witness(self, engine: Upstream) -> EngineDeath:
        since = max(self._began, engine.admitted_at)
        # The requests on a dead engine fail one by one: the others are still on it, or have just failed.
        was_alone = not engine.in_flight and engine.failed_at < since and engine.trial is None
        engine.failed_at = monotonic()
        return EngineDeath(engine.name, self._request_id, since, was_alone, self.is_isolated)

    async def _try_out(self, engine: Upstream, error: UpstreamError) -> bool:
        has_passed = await probes.passes_trial(engine, self._context.settings.first_token_timeout)
        if engine.trial is not asyncio.current_task():  # it was let in again meanwhile
            return has_passed
        if has_passed:
            engine.trial, engine.needs_trial = None, bool(engine.ejection)
        else:
            self._context.upstreams.eject(engine, str(error))
        return has_passed
