"""The engines, and which of them take work."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from pdctl.proxy.log import LogWriter
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams import listing, monitor
from pdctl.proxy.upstreams.backlog import Backlog
from pdctl.proxy.upstreams.cache import PrefixCache
from pdctl.proxy.upstreams.groups import Groups, name_deployments
from pdctl.proxy.upstreams.listing import Cards, ModelListing
from pdctl.proxy.upstreams.monitor import EngineMonitor
from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.timeouts import within

COMEBACK_SECONDS = 3
LISTING_AGE_SECONDS = 1.0  # the oldest that a list of models may be, when a request depends on it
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
    deployment: str = ""  # a name of its base model; empty until it has said
    ejection: str = ""  # why it is out
    needs_trial: bool = False  # it failed at real work, so a good /health proves nothing
    trial_headers: bytes = b""  # of the request that it failed, whose API key a trial needs too
    expected_back: float = 0  # until then, it is worth waiting for
    trial: asyncio.Task[bool] | None = None  # after a 5xx: whether it still computes anything
    admitted_at: float = field(default_factory=monotonic)
    failed_at: float = 0  # when a request last failed on it
    in_flight: int = 0  # with its leases
    leases: int = 0  # prompts that it has finished, and that decode is not known to have read
    kv_tokens: int = 0  # the space that its running requests take
    slowness: float = 1  # its time for a prompt token, against the fastest of its role
    proven_tokens: int = 0  # the longest prompt plus limit that it has accepted
    partners: "set[Upstream] | None" = None  # the engines that it may split requests with; None for all
    cache: PrefixCache = field(default_factory=PrefixCache)
    backlog: Backlog = field(default_factory=Backlog)
    pool: ConnectionPool = field(init=False)
    monitor: EngineMonitor = field(init=False)
    listing: ModelListing = field(init=False)

    def __post_init__(self) -> None:
        self.pool = ConnectionPool(self.url)
        self.monitor = EngineMonitor(self.url, self.pool, self.cache)
        self.pool.check_progress = self.monitor.refresh
        self.listing = ModelListing(self.url)

    @property
    def is_usable(self) -> bool:
        return not (self.ejection or self.draining)

    def disconnect(self, reason: str) -> None:
        self.pool.abort(reason)
        self.monitor.stop()
        self.listing.stop()


class UpstreamTable:
    def __init__(self, settings: Settings, log: LogWriter) -> None:
        self.engines: dict[str, Upstream] = {}
        self.groups = Groups(())
        self.own_headers = b""  # for what the proxy asks on its own account: an API key
        self.listeners: list[Callable[[], None]] = []
        self.ejections = 0
        self.reported_degraded = False  # by the supervisor, which knows of more than missing roles
        self.is_unproven = False  # no pair has passed a canary yet
        self._settings = settings
        self._log = log
        self._falling_back: set[str] = set()  # deployments
        self._changed = asyncio.Event()

    @property
    def can_serve(self) -> bool:
        fallback = self._settings.fallback
        return any(group.can_serve(may_fall_back=fallback) for group in self.groups.deployments.values())

    @property
    def is_degraded(self) -> bool:
        groups = self.groups
        return self.reported_degraded or any(
            group.lacks_role or (groups.has_several and not group.usable)
            for group in groups.deployments.values()
        )

    @property
    def cards(self) -> Cards:
        """The models of the engines that take work."""
        cards: Cards = {}
        for name, group in self.groups.by_model.items():
            if card := next(filter(None, (engine.listing.cards.get(name) for engine in group.usable)), None):
                cards[name] = card
        return cards

    def remove(self, engine: Upstream) -> None:
        """Requests in flight on it fail at once, and so move elsewhere. Call `refresh` afterwards."""
        del self.engines[engine.name]
        engine.ejection = "it was removed"
        engine.disconnect(engine.ejection)
        engine.backlog.turn_away()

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
        name_deployments(self.engines.values())
        earlier, self.groups = self.groups, Groups(self.engines.values())
        for engine in self.engines.values():
            if not engine.is_usable:
                engine.backlog.turn_away()
        for name in self.groups.ambiguous - earlier.ambiguous:
            base = self.groups.by_model[name].deployment
            self._log.write(f"warning: several base models have the name {name!r}; it now means {base!r}'s")
        self._log_fallbacks()
        self._notify()
        self._changed.set()
        self._changed = asyncio.Event()

    def read_listing(self, engine: Upstream) -> "asyncio.Task[None]":
        return engine.listing.refresh(self.own_headers, self.refresh)

    async def read_listing_anew(self, engine: Upstream) -> None:
        """A reading that is under way may date from before what the caller has just learnt."""
        for _ in range(1 + engine.listing.is_being_read):
            await asyncio.wait([self.read_listing(engine)])

    async def update_listings(self) -> None:
        due = monotonic() - LISTING_AGE_SECONDS
        readings = [
            self.read_listing(engine)
            for engine in self.groups.everyone.usable
            if not engine.listing.has_failed
            and (engine.listing.read_at < due or engine.listing.is_being_read)
        ]
        if readings:
            await asyncio.wait(readings)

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
            if not engine.ejection and now >= engine.listing.read_at + listing.INTERVAL_SECONDS:
                self.read_listing(engine)
        for group in self.groups.deployments.values():
            if any(engine.backlog.held for engine in group.prefills):
                idle = sum(not engine.backlog.tokens for engine in group.prefills)
                max(group.prefills, key=lambda engine: len(engine.backlog.held)).backlog.turn_away(idle)

    def compare_speeds(self, now: float) -> None:
        """An old measurement lapses, or an engine that was slow once would get no work to disprove it."""
        groups = self.groups.deployments.values()
        for peers in [role for group in groups for role in (group.prefills, group.decodes, group.unified)]:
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

    def _log_fallbacks(self) -> None:
        deployments = self.groups.deployments
        self._falling_back.intersection_update(deployments)
        for name, group in deployments.items():
            which = f" for {name!r}" if name else ""
            if group.lacks_role and group.can_serve(may_fall_back=self._settings.fallback):
                if name not in self._falling_back:
                    role = "decode" if group.prefills else "prefill"
                    self._log.write(f"warning: degraded: no {role} engine is usable{which}")
                self._falling_back.add(name)
            elif name in self._falling_back:
                self._falling_back.remove(name)
                if not group.lacks_role:
                    self._log.write(f"no longer degraded{which}")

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
