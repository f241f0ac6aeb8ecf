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
from pdctl.proxy.upstreams.disk import DiskPrefixes
from pdctl.proxy.upstreams.evidence import Evidence, Fingerprints
from pdctl.proxy.upstreams.groups import Groups, name_deployments
from pdctl.proxy.upstreams.health import Admitted, Ejected, Event, Health
from pdctl.proxy.upstreams.listing import FINGERPRINT_FIELD, Cards, ModelListing
from pdctl.proxy.upstreams.monitor import EngineMonitor
from pdctl.proxy.upstreams.usage import Usage
from pdctl.proxy.wire.client import ConnectionPool
from pdctl.proxy.wire.timeouts import within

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
    connector: str = "nixl"  # how it hands KV over; one of the choices of that setting
    fingerprint: str = ""  # equal for engines that may exchange KV, and continue each other's streams
    deployment: str = ""  # a name of its base model; empty until it has said
    kv_settings: Evidence = field(default_factory=Evidence)  # which only a proxy that runs alone reads
    canary_group: str = ""  # equal for engines that a canary may show to have one fingerprint
    checkpoint: str = ""  # equal for engines of one model, whatever their fingerprints; empty if unknown
    health: Health = field(default_factory=lambda: Health(monotonic()))
    usage: Usage = field(default_factory=Usage)
    slowness: float = 1  # its time for a prompt token, against the fastest of its role
    proven_tokens: int = 0  # the longest prompt plus limit that it has accepted
    system_fingerprint: str | None = None  # in its last usage event; None before the first
    partners: "set[Upstream] | None" = None  # the engines that it may split requests with; None for all
    cache: PrefixCache = field(default_factory=PrefixCache)
    disk: DiskPrefixes | None = None  # the table's, once it is in one
    backlog: Backlog = field(default_factory=Backlog)
    pool: ConnectionPool = field(init=False)
    monitor: EngineMonitor = field(init=False)
    listing: ModelListing = field(init=False)

    def __post_init__(self) -> None:
        self.pool = ConnectionPool(self.url)
        self.monitor = EngineMonitor(self.url, self.pool, self.cache, self.usage, self.backlog)
        self.pool.check_progress = self.monitor.refresh
        self.listing = ModelListing(self.url)

    @property
    def progressed_at(self) -> float:
        """When all of its ranks that have work were last seen to compute."""
        return min(self.pool.progressed_at, self.pool.stalled_since)

    def forget(self) -> None:
        """What was learnt of it, since it has probably restarted."""
        self.proven_tokens, self.system_fingerprint = 0, None
        self.cache.clear()
        self.backlog.forget_speed()
        self.monitor.mark_stale()

    def disconnect(self, reason: str) -> None:
        self.pool.abort(reason)
        self.monitor.stop()
        self.listing.stop()


class UpstreamTable:
    def __init__(self, settings: Settings, log: LogWriter) -> None:
        self.engines: dict[str, Upstream] = {}
        self.groups = Groups(())
        self.disk = DiskPrefixes(settings, log)
        self.fingerprints: Fingerprints | None = None  # unless a supervisor gives them
        self.own_headers = b""  # for what the proxy asks on its own account: an API key
        self.listeners: list[Callable[[], None]] = []
        self.ejections = 0
        # By an engine's name and role, and then by source. An engine's replacement goes on from them.
        self.prompt_tokens: dict[tuple[str, str], dict[str, float]] = {}
        self.reported_degraded = False  # by the supervisor, which knows of more than missing roles
        self.is_upgrading = False  # as the supervisor says
        self.restart_seconds = 0.0  # the longest that the supervisor gives an engine to start
        self.is_paused = False  # a planned change has left no usable engine, so requests wait for one
        self.resumed_at = 0.0  # when the last pause ended
        self.is_unproven = False  # no pair has passed a canary yet
        self._settings = settings
        self._log = log
        self._falling_back: set[str] = set()  # deployments
        self._changed = asyncio.Event()

    @property
    def may_fall_back(self) -> bool:
        """Whether one role may serve whole requests. The setting is about faults, and an upgrade is none."""
        return self._settings.fallback or self.is_upgrading or bool(self.groups.mixed)

    @property
    def can_serve(self) -> bool:
        fallback = self.may_fall_back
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
                is_known = group.fingerprint and not self.fingerprints
                cards[name] = card | {FINGERPRINT_FIELD: group.fingerprint} if is_known else card
        return cards

    def add(self, engine: Upstream, problem: str = "") -> None:
        """With a problem, it starts out. Call `refresh` afterwards."""
        self.engines[engine.name] = engine
        counts = self.prompt_tokens.setdefault((engine.name, engine.role), engine.monitor.prompt_tokens)
        engine.monitor.prompt_tokens = counts
        engine.disk, engine.monitor.on_slow_disk = self.disk, self.disk.pause
        if problem:
            engine.health.on(Ejected(problem), monotonic())

    def remove(self, engine: Upstream) -> None:
        """Requests in flight on it fail at once, and so move elsewhere. Call `refresh` afterwards."""
        del self.engines[engine.name]
        engine.health.on(Ejected("it was removed"), monotonic())
        engine.disconnect("it was removed")
        engine.backlog.turn_away()

    def report(self, engine: Upstream, event: Event) -> None:
        if self.apply(engine, event):
            self.refresh()

    def apply(self, engine: Upstream, event: Event) -> bool:
        """`report`, for several changes that routing should see at once. True if `refresh` is due."""
        health = engine.health
        was_out, was_usable = health.state.is_out, health.is_usable
        health.on(event, monotonic())
        if isinstance(event, Admitted):
            engine.forget()
        if health.state.is_out == was_out:
            return health.is_usable != was_usable
        if was_out:
            self._log.write(f"{engine.role} engine {engine.name} is in")
        else:
            self.ejections += 1
            self._log.write(f"warning: {engine.role} engine {engine.name} is out: {health.state.reason}")
        return True

    def refresh(self) -> None:
        """Takes in any change to `engines`, or to the settings."""
        self.disk.follow_settings()
        name_deployments(self.engines.values())
        if self.fingerprints:
            self.fingerprints.assign(self.engines.values())
        earlier, self.groups = self.groups, Groups(self.engines.values())
        was_paused, self.is_paused = self.is_paused, self.is_upgrading and not self.groups.everyone.usable
        if was_paused and not self.is_paused:
            self.resumed_at = monotonic()
        for engine in self.engines.values():
            if not engine.health.is_usable:
                engine.backlog.turn_away()
        for name in self.groups.ambiguous - earlier.ambiguous:
            base = self.groups.by_model[name].deployment
            self._log.write(f"warning: several base models have the name {name!r}; it now means {base!r}'s")
        self._log_mixtures(earlier)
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
            if engine.usage.holds:
                engine.backlog.sweep(now)
            if engine.health.state.is_out:
                continue
            pause = monitor.WATCH_SECONDS if engine.backlog.needs_watching else interval
            if engine.monitor.is_stale and now >= engine.monitor.read_at + pause:
                engine.monitor.refresh().add_done_callback(lambda _: self._notify())
                self.compare_speeds(now)
            if now >= engine.listing.read_at + listing.INTERVAL_SECONDS:
                self.read_listing(engine)
        for group in self.groups.deployments.values():
            for peers in (group.prefills, group.decodes, group.unified):
                if any(engine.backlog.held for engine in peers):
                    idle = sum(not engine.backlog.tokens for engine in peers)
                    max(peers, key=lambda engine: len(engine.backlog.held)).backlog.turn_away(idle)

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
        stale = [
            each for each in self.engines.values() if each.monitor.is_stale and not each.health.state.is_out
        ]
        if stale:
            await asyncio.wait([engine.monitor.refresh() for engine in stale], timeout=seconds)
            self._notify()

    def _log_mixtures(self, earlier: Groups) -> None:
        """Under a supervisor they are planned, and `status` shows them."""
        for name in self.groups.mixed if self.fingerprints else ():
            chosen = self.groups.deployments[name].fingerprint
            if name not in earlier.mixed or chosen != earlier.deployments[name].fingerprint:
                others = "; ".join(sorted(self.groups.mixed[name]))
                self._log.write(
                    f"warning: engines with one model name differ, so they share no request. New requests "
                    f"go to those with [{chosen}], and not to those with [{others}]"
                )

    def _log_fallbacks(self) -> None:
        deployments = self.groups.deployments
        self._falling_back.intersection_update(deployments)
        for name, group in deployments.items():
            which = f" for {name!r}" if name else ""
            if group.lacks_role and group.can_serve(may_fall_back=self.may_fall_back):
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

    def deadline(self, arrived: float) -> float:
        """When a request stops waiting for its turn. Its time starts anew after a pause."""
        start = arrived + self.restart_seconds if self.is_paused else max(arrived, self.resumed_at)
        return start + self._settings.first_token_timeout

    async def wait_for_comeback(self, since: float) -> bool:
        """Waits for a change, if an engine is expected. False when waiting cannot help."""
        hopes = [engine.health.state.expected_back for engine in self.engines.values()]
        if self.is_paused:
            hopes.append(self.deadline(since))
        seconds = max(hopes, default=0) - monotonic()
        if seconds <= 0:
            return False
        try:
            await within(seconds, self._changed.wait())
        except TimeoutError:
            return False
        return True
