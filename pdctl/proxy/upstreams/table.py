"""The engines, and which of them take work."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from pdctl.proxy.log import LogWriter
from pdctl.proxy.settings import Settings
from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.timeouts import within

ROLES = ("prefill", "decode", "unified")
COMEBACK_SECONDS = 3


@dataclass(eq=False, slots=True)
class Upstream:
    name: str
    role: str
    url: str
    epoch: int = 0
    draining: bool = False
    ejection: str = ""  # why it is out
    needs_trial: bool = False  # it failed at real work, so a good /health proves nothing
    trial_headers: bytes = b""  # of the request that it failed, whose API key a trial needs too
    expected_back: float = 0  # until then, it is worth waiting for
    trial: asyncio.Task[bool] | None = None  # after a 5xx: whether it still computes anything
    admitted_at: float = field(default_factory=monotonic)
    failed_at: float = 0  # when a request last failed on it
    in_flight: int = 0  # with the handles that decode has not read yet
    queued_tokens: int = 0  # of prompts that it has yet to compute
    proven_tokens: int = 0  # the longest prompt plus limit that it has accepted
    pool: ConnectionPool = field(init=False)

    def __post_init__(self) -> None:
        self.pool = ConnectionPool(self.url)

    @property
    def is_usable(self) -> bool:
        return not (self.ejection or self.draining)

    def add_work(self, prompt_tokens: int = 0) -> None:
        self.in_flight += 1
        self.queued_tokens += prompt_tokens

    def remove_work(self, prompt_tokens: int = 0) -> None:
        self.in_flight -= 1
        self.queued_tokens -= prompt_tokens


class UpstreamTable:
    def __init__(self, settings: Settings, log: LogWriter) -> None:
        self.engines: dict[str, Upstream] = {}
        # The usable engines of each role, the one that was chosen longest ago first.
        self.prefills: list[Upstream] = []
        self.decodes: list[Upstream] = []
        self.unified: list[Upstream] = []
        self.listeners: list[Callable[[], None]] = []
        self.ejections = 0
        self.reported_degraded = False  # by the supervisor, which knows of more than missing roles
        self._settings = settings
        self._log = log
        self._is_split = False
        self._was_falling_back = False
        self._changed = asyncio.Event()

    @property
    def can_serve(self) -> bool:
        if self._settings.fallback:
            return bool(self.unified or self.prefills or self.decodes)
        return bool(self.unified or (self.prefills and self.decodes))

    @property
    def lacks_role(self) -> bool:
        return self._is_split and not (self.prefills and self.decodes)

    @property
    def is_degraded(self) -> bool:
        return self.lacks_role or self.reported_degraded

    @property
    def generator_count(self) -> int:
        return len(self.decodes) + len(self.unified) or len(self.prefills)

    def remove(self, engine: Upstream) -> None:
        """Requests in flight on it fail at once, and so move elsewhere. Call `refresh` afterwards."""
        del self.engines[engine.name]
        engine.ejection = "it was removed"
        engine.pool.abort(engine.ejection)

    def eject(
        self, engine: Upstream, reason: str, *, needs_trial: bool = False, may_return: bool = False
    ) -> None:
        engine.needs_trial |= needs_trial
        if engine.ejection:
            return
        engine.ejection = reason
        engine.expected_back = monotonic() + COMEBACK_SECONDS if may_return else 0
        self.ejections += 1
        self._log.write(f"warning: {engine.role} engine {engine.name} is out: {reason}")
        self.refresh()

    def admit(self, engine: Upstream) -> None:
        engine.needs_trial, engine.trial = False, None
        engine.admitted_at = monotonic()
        engine.proven_tokens = 0
        if engine.ejection:
            engine.ejection = ""
            self._log.write(f"{engine.role} engine {engine.name} is in")
            self.refresh()

    def refresh(self) -> None:
        """Takes in any change to `engines`."""
        engines = self.engines.values()
        self.prefills, self.decodes, self.unified = (
            [engine for engine in engines if engine.role == role and engine.is_usable] for role in ROLES
        )
        self._is_split = any(engine.role != "unified" for engine in engines)
        is_falling_back = self.lacks_role and self.can_serve
        if is_falling_back and not self._was_falling_back:
            self._log.write(
                f"warning: degraded: no {'decode' if self.prefills else 'prefill'} engine is usable"
            )
        elif self._was_falling_back and not self.lacks_role:
            self._log.write("no longer degraded")
        self._was_falling_back = is_falling_back
        for listener in self.listeners:
            listener()
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait_for_comeback(self) -> bool:
        """Waits for a change, if an engine may be back in a moment. False when waiting cannot help."""
        hopes = [engine.expected_back for engine in self.engines.values() if engine.ejection]
        seconds = max(hopes, default=0) - monotonic()
        if seconds <= 0:
            return False
        try:
            await within(seconds, self._changed.wait())
        except TimeoutError:
            return False
        return True
