"""Reading engines' /metrics: the size of their caches, where prompts' KV came from, and signs of progress."""

from collections.abc import Callable
from math import inf
from time import monotonic

from pdctl.engine.metrics import EngineMetrics, parse_metrics
from pdctl.proxy.upstreams.backlog import Backlog
from pdctl.proxy.upstreams.cache import PrefixCache
from pdctl.proxy.upstreams.poller import Poller
from pdctl.proxy.upstreams.usage import Usage
from pdctl.proxy.wire.client import ConnectionPool, fetch

INTERVAL_SECONDS = 5.0
WATCH_SECONDS = 0.15  # while held prompts wait for what it shows
READ_SECONDS = 3.0
SOURCES = {"cached": "cached_tokens", "loaded": "loaded_tokens", "computed": "computed_tokens"}
_COUNTERS = ("steps", "generated_tokens", *SOURCES.values())


class EngineMonitor(Poller):
    """It reads only an engine that has had work since the last reading, since each costs it milliseconds."""

    def __init__(
        self, url: str, pool: ConnectionPool, cache: PrefixCache, usage: Usage, backlog: Backlog
    ) -> None:
        self.prompt_tokens = dict.fromkeys(SOURCES, 0.0)  # since the first reading, across restarts
        self.on_slow_disk: Callable[[], None] = lambda: None
        self._url, self._pool, self._cache, self._usage = url, pool, cache, usage
        self._backlog = backlog
        self._finished: int | None = None  # the engine's requests, at the last reading
        self._last: EngineMetrics | None = None
        self._progressed = EngineMetrics()

    @property
    def is_stale(self) -> bool:
        return self._usage.requests > 0 or self._usage.finished != self._finished

    def mark_stale(self) -> None:
        self._finished = None

    def take(self, metrics: EngineMetrics) -> None:
        last, self._last = self._last, metrics
        if metrics.block_tokens > 0 and metrics.kv_capacity > 0:
            self._cache.resize(metrics.block_tokens, metrics.kv_capacity, is_enabled=metrics.caches_prefixes)
        if metrics.running or metrics.kv_capacity:  # else it may have no gauges
            self._backlog.note_waiting(max(self._usage.requests - int(metrics.running), 0))
        if last is None:
            self._progressed = metrics
            return
        pool, has_progressed = self._pool, metrics.has_progressed_since(self._progressed)
        if has_progressed:
            self._progressed, pool.progressed_at = metrics, monotonic()
        # The pool takes any token for progress, but one rank's tokens say nothing about another.
        has_stalled_rank = metrics.ranks > 1 and metrics.has_work and not has_progressed
        pool.stalled_since = min(pool.stalled_since, monotonic()) if has_stalled_rank else inf
        if any(getattr(metrics, name) < getattr(last, name) for name in _COUNTERS):
            self._cache.clear()  # it has restarted
            last = EngineMetrics()
        if metrics.disk_slow_loads > last.disk_slow_loads:
            self.on_slow_disk()
        for source, name in SOURCES.items():
            self.prompt_tokens[source] += getattr(metrics, name) - getattr(last, name)

    async def _read(self) -> None:
        self._finished = self._usage.finished
        if text := await fetch(self._url, b"GET /metrics", b"", READ_SECONDS):  # else routing does without
            self.take(parse_metrics(text.decode(errors="replace")))
