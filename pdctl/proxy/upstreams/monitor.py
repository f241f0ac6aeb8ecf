"""Reading engines' /metrics: the size of their caches, where prompts' KV came from, and signs of progress."""

import asyncio
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf, isfinite
from time import monotonic

from pdctl.proxy.upstreams.cache import PrefixCache
from pdctl.proxy.wire.client import ConnectionPool, fetch

INTERVAL_SECONDS = 5.0
READ_SECONDS = 3.0
SOURCES = {"local_cache_hit": "cached", "external_kv_transfer": "loaded", "local_compute": "computed"}

_COUNTERS = ("generation_tokens_total", "iteration_tokens_total_count")
# A prefill chunk gives no token and counts no step, but it does take blocks.
_PROGRESS = (*_COUNTERS, "kv_cache_usage_perc")
_NAMES = "|".join((*_PROGRESS, "prompt_tokens_by_source_total", "cache_config_info"))
_SAMPLE = re.compile(rf"\nvllm:({_NAMES})(\{{.*\}})? (\S+)")
_LABEL = re.compile(r'(\w+)="([^"]*)"')


@dataclass
class Reading:
    values: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    block_tokens: int = 0
    capacity: int = 0
    caches_prefixes: bool = True


def parse_reading(text: str) -> Reading:
    """Sums over data-parallel ranks. What is missing or malformed stays 0."""
    reading = Reading()
    for name, label_text, value in _SAMPLE.findall("\n" + text):
        labels = dict(_LABEL.findall(label_text))
        with suppress(ValueError, KeyError):
            if name == "cache_config_info":
                reading.block_tokens = int(labels["block_size"])
                reading.caches_prefixes = labels.get("enable_prefix_caching") != "False"
                # Blocks times their size is wrong for a model with several kinds of layer.
                tokens = labels.get("kv_cache_size_tokens", "")
                reading.capacity += (
                    int(tokens)
                    if tokens.isdecimal()
                    else int(labels["num_gpu_blocks"]) * reading.block_tokens
                )
            elif isfinite(float(value)):
                reading.values[name if name in _PROGRESS else SOURCES[labels["source"]]] += float(value)
    return reading


class EngineMonitor:
    """It reads only an engine that has had work since the last reading, since each costs it milliseconds."""

    def __init__(self, url: str, pool: ConnectionPool, cache: PrefixCache) -> None:
        self.prompt_tokens = dict.fromkeys(SOURCES.values(), 0.0)  # since the first reading, across restarts
        self.is_stale = True
        self.read_at = -inf
        self._url, self._pool, self._cache = url, pool, cache
        self._last: Reading | None = None
        self._reading: asyncio.Task[None] | None = None

    def refresh(self) -> "asyncio.Task[None]":
        """Starts a reading, unless one is under way."""
        if self._reading is None or self._reading.done():
            self.is_stale, self.read_at = False, monotonic()
            self._reading = asyncio.create_task(self._read())
        return self._reading

    def stop(self) -> None:
        if self._reading:
            self._reading.cancel()

    def take(self, reading: Reading) -> None:
        last, self._last, values = self._last, reading, reading.values
        if reading.block_tokens > 0 and reading.capacity > 0:
            self._cache.resize(reading.block_tokens, reading.capacity, is_enabled=reading.caches_prefixes)
        if last is None:
            return
        if any(values[name] != last.values[name] for name in _PROGRESS):
            self._pool.progressed_at = monotonic()
        if any(values[name] < last.values[name] for name in (*_COUNTERS, *self.prompt_tokens)):
            self._cache.clear()  # it has restarted
            last = Reading()
        for source in self.prompt_tokens:
            self.prompt_tokens[source] += values[source] - last.values[source]

    async def _read(self) -> None:
        if text := await fetch(self._url, b"GET /metrics", b"", READ_SECONDS):  # else routing does without
            self.take(parse_reading(text.decode(errors="replace")))
