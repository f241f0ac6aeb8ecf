"""What an engine's /metrics says, under names that hold for every connector."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

_SERIES = {
    "running": ("vllm:num_requests_running",),
    "waiting": ("vllm:num_requests_waiting",),
    "kv_use": ("vllm:kv_cache_usage_perc",),
    "steps": ("vllm:iteration_tokens_total_count", "pdctl_progress_total"),  # an inner proxy has the second
    "generated_tokens": ("vllm:generation_tokens_total",),
    "finished": ("vllm:request_prompt_tokens_count",),
    "finished_prompt_tokens": ("vllm:request_prompt_tokens_sum",),
    "finished_answer_tokens": ("vllm:request_generation_tokens_sum",),
    "prefill_seconds": ("vllm:request_prefill_time_seconds_sum",),
    "gaps": ("vllm:inter_token_latency_seconds_count",),
    "gap_seconds": ("vllm:inter_token_latency_seconds_sum",),
    "preemptions": ("vllm:num_preemptions_total",),
    "external_tokens": ("vllm:external_prefix_cache_hits_total",),
    "transfer_bytes": ("vllm:tmpfs_bytes_transferred_total", "vllm:nixl_bytes_transferred_sum"),
    "transfer_seconds": ("vllm:tmpfs_xfer_time_seconds_total", "vllm:nixl_xfer_time_seconds_sum"),
    "transfers": ("vllm:tmpfs_num_transfers_total", "vllm:nixl_bytes_transferred_count"),
    "early_tokens": ("vllm:tmpfs_first_tokens_total",),
    "shared_bytes": ("vllm:tmpfs_shared_bytes_total",),
    "shared_discards": ("vllm:tmpfs_shared_discards_total",),
    "disk_hit_tokens": ("vllm:tmpfs_disk_hit_tokens_total",),
    "disk_slow_loads": ("vllm:tmpfs_disk_slow_loads_total",),
    "failed_loads": (
        "vllm:tmpfs_num_failed_transfers_total",
        "vllm:nixl_num_failed_transfers_total",
        "vllm:nixl_num_declined_expired_reads_total",  # vLLM 0.35 counts a lease that ran out apart
    ),
}
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_SOURCES = {
    "local_compute": "computed_tokens",
    "local_cache_hit": "cached_tokens",
    "external_kv_transfer": "loaded_tokens",
}
_CACHE_CONFIG = "vllm:cache_config_info"
_FIELDS = {name: field for field, names in _SERIES.items() for name in names}
_NAMES = (_BY_SOURCE, _CACHE_CONFIG, *_FIELDS)
# The proxy parses between tokens, and prometheus_client's parser would stall its streams.
_SAMPLE = re.compile(rf"\n({'|'.join(_NAMES)})(\{{.*\}})? (\S+)")
_LABEL = re.compile(r'(\w+)="([^"]*)"')


@dataclass(frozen=True)
class EngineMetrics:
    running: float = 0
    waiting: float = 0
    kv_use: float = 0  # from 0 to 1
    steps: float = 0
    generated_tokens: float = 0
    finished: float = 0  # requests
    finished_prompt_tokens: float = 0
    finished_answer_tokens: float = 0
    prefill_seconds: float = 0  # of finished requests, from their first step to their first token
    gaps: float = 0  # between two steps of one stream
    gap_seconds: float = 0
    preemptions: float = 0
    external_tokens: float = 0  # loads that were planned: no proof that they completed
    transfer_bytes: float = 0  # completed, as counted by the decode side
    transfer_seconds: float = 0
    transfers: float = 0
    failed_loads: float = 0
    early_tokens: float = 0  # answers that began before their KV was loaded
    shared_bytes: float = 0  # loaded from other engines' prefix caches
    shared_discards: float = 0
    disk_hit_tokens: float = 0
    disk_slow_loads: float = 0  # each pauses the engine's loading from disk
    # Prompt tokens, by where their KV came from.
    computed_tokens: float = 0
    cached_tokens: float = 0
    loaded_tokens: float = 0
    kv_capacity: int = 0  # in tokens; 0 if the engine does not say
    block_tokens: int = 0
    caches_prefixes: bool = True
    kv_dtype: str = ""
    ranks: int = 1  # data-parallel ones, which share the engine's port
    by_rank: tuple["EngineMetrics", ...] = ()  # empty for a single rank

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def has_progressed_since(self, earlier: "EngineMetrics") -> bool:
        """Some rank has moved, and none that has work stood still.

        Ranks move at different times, so `earlier` should be the last reading that showed progress.
        """
        ranks, before = self.by_rank or (self,), earlier.by_rank or (earlier,)
        if len(ranks) != len(before):
            return True
        still = [now for now, then in zip(ranks, before, strict=True) if now._position == then._position]
        return len(still) < len(ranks) and not any(rank.has_work for rank in still)

    @property
    def _position(self) -> tuple[float, ...]:
        # A prefill chunk gives no token and counts no step, but it does take blocks.
        return self.steps, self.generated_tokens, self.kv_use


def parse_metrics(text: str) -> EngineMetrics:
    """The figures of the whole engine. What is missing or malformed is 0."""
    figures: dict[int, dict[str, Any]] = defaultdict(lambda: defaultdict(float))
    config: dict[str, str] = {}
    for name, label_text, value in _SAMPLE.findall("\n" + text):
        labels = dict(_LABEL.findall(label_text))
        with suppress(ValueError, KeyError):
            own = figures[int(labels.get("engine", 0))]
            if name == _CACHE_CONFIG:
                config = labels
            elif isfinite(float(value)):
                own[_FIELDS.get(name) or _SOURCES[labels["source"]]] += float(value)
    cache = _cache_of_a_rank(config, len(figures))
    ranks = tuple(EngineMetrics(**figures[index], **cache) for index in sorted(figures))
    if len(ranks) < 2:
        return ranks[0] if ranks else EngineMetrics()
    totals: dict[str, Any] = {
        field: sum(getattr(each, field) for each in ranks)
        for field in (*_SERIES, *_SOURCES.values(), "kv_capacity")
    }
    totals["kv_use"] /= len(ranks)
    return replace(ranks[0], **totals, ranks=len(ranks), by_rank=ranks)


def _cache_of_a_rank(config: dict[str, str], ranks: int) -> dict[str, Any]:
    """Every rank shows the same config, whose tokens are one rank's and whose blocks are all ranks'."""
    try:
        block, tokens = int(config["block_size"]), config.get("kv_cache_size_tokens", "")
        # Blocks times their size is wrong for a model with several kinds of layer.
        capacity = int(tokens) if tokens.isdecimal() else int(config["num_gpu_blocks"]) * block // ranks
    except (ValueError, KeyError):
        return {}
    return {
        "kv_capacity": capacity,
        "block_tokens": block,
        "caches_prefixes": config.get("enable_prefix_caching") != "False",
        "kv_dtype": config.get("cache_dtype", ""),
    }
