"""The engines, and which of them take work."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from pdctl.proxy.log import LogWriter
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams import monitor
from pdctl.proxy.upstreams.backlog import Backlog
from pdctl.proxy.upstreams.cache import PrefixCache
from pdctl.proxy.upstreams.monitor import EngineMonitor
from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.timeouts import within

ROLES = ("prefill", "decode", "unified")
COMEBACK_SECONDS = 3
# An engine counts as slower than its peers only on a recent measurement that is clearly beyond noise.
SLOW_RATIO = 1.5
SLOW_TOKEN_SECONDS = 20e-6
SPEED_MEMORY_SECONDS = 60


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
    kv_tokens: int = 0  # the space that its running requests take
    slowness: float = 1  # its time for a prompt token, against the fastest of its role
    proven_tokens: int = 0  # the longest prompt plus limit that it has accepted
    partners: "set[Upstream] | None" = None  # the engines that it may split requests with; None for all
    cache: PrefixCache = field(default_factory=PrefixCache)
    backlog: Backlog = field(default_factory=Backlog)
    pool: ConnectionPool = field(init=False)
    monitor: EngineMonitor = field(init=False)

    def __post_init__(self) -> None:
        self.pool = ConnectionPool(self.url)
        self.monitor = EngineMonitor(self.url, self.pool, self.cache)
        self.pool.check_progress = self.monitor.refresh

    @property
    def is_usable(self) -> bool:
        return not (self.ejection or self.draining)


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
        self.is_unproven = False  # no pair has passed a canary yet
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
    def generators(self) -> list[Upstream]:
        return self.decodes + self.unified or self.prefills

    def remove(self, engine: Upstream) -> None:
        """Requests in flight on it fail at once, and so move elsewhere. Call `refresh` afterwards."""
        del self.engines[engine.name]
        engine.ejection = "it was removed"
        engine.pool.abort(engine.ejection)
        engine.backlog.turn_away()
        engine.monitor.stop()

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
        engine.cache.clear()  # it has probably restarted
        engine.backlog.forget_speed()
        engine.monitor.is_stale = True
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
        for engine in engines:
            if not engine.is_usable:
                engine.backlog.turn_away()
        self._is_split = any(engine.role != "unified" for engine in engines)
        is_falling_back = self.lacks_role and self.can_serve
        if is_falling_back and not self._was_falling_back:
            self._log.write(
                f"warning: degraded: no {'decode' if self.prefills else 'prefill'} engine is usable"
            )
        elif self._was_falling_back and not self.lacks_role:
            self._log.write("no longer degraded")
        self._was_falling_back = is_falling_back
        self._notify()
        self._changed.set()
        self._changed = asyncio.Event()

    def sweep(self, now: float) -> None:
        """Does what is due by the clock."""
        settings = self._settings
        interval = min(
            monitor.INTERVAL_SECONDS, settings.first_token_timeout / 4, settings.token_gap_timeout / 4
        )
        for engine in self.engines.values():
            engine.pool.sweep(now)
            if engine.in_flight:
                engine.backlog.sweep(now)
                engine.monitor.is_stale = True
            if engine.monitor.is_stale and not engine.ejection and now >= engine.monitor.read_at + interval:
                engine.monitor.refresh().add_done_callback(lambda _: self._notify())
                self.compare_speeds(now)
        if any(engine.backlog.held for engine in self.prefills):
            idle = sum(not engine.backlog.tokens for engine in self.prefills)
            max(self.prefills, key=lambda engine: len(engine.backlog.held)).backlog.turn_away(idle)

    def compare_speeds(self, now: float) -> None:
        """An old measurement lapses, or an engine that was slow once would get no work to disprove it."""
        for peers in (self.prefills, self.decodes, self.unified):
            recent = [each for each in peers if now - each.backlog.measured_at < SPEED_MEMORY_SECONDS]
            fastest = min((engine.backlog.token_seconds for engine in recent), default=0)
            for engine in peers:
                seconds = engine.backlog.token_seconds
                is_slow = engine in recent and seconds > max(
                    SLOW_RATIO * fastest, fastest + SLOW_TOKEN_SECONDS
                )
                engine.slowness = seconds / fastest if is_slow else 1

    async def read_metrics(self, seconds: float) -> None:
        """Brings the monitors up to date, as far as that is possible in the time."""
        stale = [each for each in self.engines.values() if each.monitor.is_stale and not each.ejection]
        if stale:
            await asyncio.wait([engine.monitor.refresh() for engine in stale], timeout=seconds)
            self._notify()

    def _notify(self) -> None:
        for listener in self.listeners:
            listener()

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
