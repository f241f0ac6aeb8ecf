"""One request's failed attempts: who is to blame, and whether to try again."""

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

MAX_DEATHS = 2
MAX_ERRORS = 6
MAX_ATTEMPTS = 200  # unreachable engines cost nothing to try, and a cluster may lose many at once


class Attempts:
    """A 5xx may be the request's own fault, and one bad request must not take every engine out.

    So the engine is only avoided at first. It is ejected when another one serves the request, or
    when it also fails a trial request.
    """

    def __init__(self, context: ProxyContext, headers: bytes) -> None:
        self.failures = 0
        self.suspects: dict[Upstream, UpstreamError] = {}
        self._context = context
        self._headers = headers
        self._deaths = 0

    def record(self, engine: Upstream, error: UpstreamError) -> None:
        """Raises if the request should not be tried again."""
        self.failures += 1
        if error.fault in (UpstreamFault.ERROR, UpstreamFault.SILENT):
            engine.trial_headers = self._headers
        if error.fault is UpstreamFault.ERROR:
            self.suspects[engine] = error
            if not engine.needs_trial:
                engine.needs_trial = True
                self._context.spawn(self._try_out(engine, error))
        else:
            self._deaths += error.fault is not UpstreamFault.UNREACHABLE
            is_silent, is_lost = error.fault is UpstreamFault.SILENT, error.fault is UpstreamFault.LOST
            self._context.upstreams.eject(engine, str(error), needs_trial=is_silent, may_return=is_lost)
        if self._deaths >= MAX_DEATHS:
            raise HttpError(error.status, "Two engines died on this request, so it was not tried again.")
        if len(self.suspects) >= MAX_ERRORS or self.failures >= MAX_ATTEMPTS:
            raise self.no_engine_left()

    def convict_suspects(self) -> None:
        for engine, error in self.suspects.items():
            self._context.upstreams.eject(engine, str(error), needs_trial=True)

    def no_engine_left(self) -> HttpError:
        for error in self.suspects.values():
            return HttpError(
                error.status, "Every engine that was tried failed on this request. Their logs say why."
            )
        return HttpError(503, "No engine is available.", b"retry-after: 5\r\n")

    async def _try_out(self, engine: Upstream, error: UpstreamError) -> None:
        epoch = engine.epoch
        has_passed = await probes.passes_trial(engine, self._context.settings.first_token_timeout)
        if not has_passed and engine.epoch == epoch and engine.needs_trial:
            self._context.upstreams.eject(engine, str(error))
        elif not engine.ejection:
            engine.needs_trial = False
