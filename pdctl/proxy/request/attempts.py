"""One request's failed attempts: who is to blame, and whether to try again."""

import asyncio
from functools import partial

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.routing.quarantine import EngineDeath
from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.health import Ejected, Failed, TrialBegan, TrialEnded
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

MAX_DEATHS = 2
MAX_ERRORS = 6
MAX_FAILURES = 200  # unreachable engines cost nothing to try, and a cluster may lose many at once


class Attempts:
    """After a 5xx an engine is only avoided, until another serves the request or it fails a trial."""

    is_isolated = False  # the current attempt, by the quarantine
    _body: RequestBody | None = None  # what a death counts against
    _began = 0.0
    _failures = _deaths = 0
    _was_overdue = False

    def __init__(self, context: ProxyContext, request_id: str, headers: bytes) -> None:
        self.avoided: dict[Upstream, UpstreamError] = {}
        self._context = context
        self._request_id = request_id
        self._headers = headers

    def begin(self, body: RequestBody, now: float) -> None:
        self._body, self._began = body, now

    def note_failure(self, engine: Upstream, error: UpstreamError, *, had_begun: bool) -> None:
        """Raises if the request should not be tried again."""
        fault = error.fault
        if fault is UpstreamFault.OVERDUE:
            if self._was_overdue:
                raise HttpError(error.status, "The engines are working, but did not get to this request.")
            self._was_overdue = True
            return
        death = self._record_failure(engine, error, had_begun=had_begun)
        if engine.health.is_draining:  # it was to be stopped anyway, so this counts against nobody
            if fault is UpstreamFault.ERROR:  # it stays in, and may be the request's last resort
                self.avoided[engine] = error
            return
        self._failures += 1
        if fault is UpstreamFault.ERROR:
            self._note_error(engine, error, death)
        elif fault is not UpstreamFault.UNREACHABLE:
            self._note_death(error, death)
        if len(self.avoided) >= MAX_ERRORS or self._failures >= MAX_FAILURES:
            raise self.no_engine_left()

    def note_success(self) -> None:
        if self._body and self._context.quarantine.suspects:
            self._context.quarantine.clear(self._body)
        self._body = None
        for engine, error in self.avoided.items():
            self._context.upstreams.report(engine, Ejected(str(error), needs_trial=True))

    def no_engine_left(self) -> HttpError:
        for error in self.avoided.values():
            return HttpError(
                error.status, "Every engine that was tried failed on this request. Their logs say why."
            )
        return HttpError(503, "No engine is available.", b"retry-after: 5\r\n")

    def _record_failure(self, engine: Upstream, error: UpstreamError, *, had_begun: bool) -> EngineDeath:
        """Tells the table, and returns what the quarantine needs if this proves to be a death."""
        health = engine.health
        since = max(self._began, health.admitted_at)
        # The requests on a dead engine fail one by one: the others are still on it, or have just failed.
        was_alone = not engine.usage.requests and health.failed_at < since and health.state.trial is None
        self._context.upstreams.report(engine, Failed(error, self._headers))
        return EngineDeath(engine.name, self._request_id, since, was_alone, self.is_isolated, had_begun)

    def _note_death(self, error: UpstreamError, death: EngineDeath) -> None:
        if self._body:
            self._context.quarantine.strike(self._body, death)
            self._context.quarantine.check(self._body)
        self._deaths += 1
        if self._deaths >= MAX_DEATHS:
            raise HttpError(error.status, "Two engines died on this request, so it was not tried again.")

    def _note_error(self, engine: Upstream, error: UpstreamError, death: EngineDeath) -> None:
        self.avoided[engine] = error
        if (trial := engine.health.state.trial) is None:
            trial = self._context.spawn(self._try_out(engine, error))
            self._context.upstreams.report(engine, TrialBegan(trial))
        trial.add_done_callback(partial(self._judge_error, death))

    def _judge_error(self, death: EngineDeath, trial: asyncio.Task[bool]) -> None:
        """A 5xx from an engine that then computes nothing was a death too."""
        if self._body and not trial.cancelled() and not trial.result():
            self._context.quarantine.strike(self._body, death)

    async def _try_out(self, engine: Upstream, error: UpstreamError) -> bool:
        has_passed = await probes.passes_trial(engine, self._context.settings.first_token_timeout)
        ended = TrialEnded(asyncio.current_task(), "" if has_passed else str(error))
        self._context.upstreams.report(engine, ended)
        return has_passed
