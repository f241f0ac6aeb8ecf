"""What an engine's /metrics says, under names that hold for every connector."""

from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

_SERIES = {
    "running": ("vllm:num_requests_running",),
    "waiting": ("vllm:num_requests_waiting",),
    "kv_use": ("vllm:kv_cache_usage_perc",),
    "steps": ("vllm:iteration_tokens_total_count",),
    "generated_tokens": ("vllm:generation_tokens_total",),
    "preemptions": ("vllm:num_preemptions_total",),
    "external_tokens": ("vllm:external_prefix_cache_hits_total",),
    "transfer_bytes": ("vllm:tmpfs_bytes_transferred_total", "vllm:nixl_bytes_transferred_sum"),
    "transfer_seconds": ("vllm:tmpfs_xfer_time_seconds_total", "vllm:nixl_xfer_time_seconds_sum"),
    "transfers": ("vllm:tmpfs_num_transfers_total", "vllm:nixl_bytes_transferred_count"),
    "shared_bytes": ("vllm:tmpfs_shared_bytes_total",),
    "shared_discards": ("vllm:tmpfs_shared_discards_total",),
    "failed_loads": (
        "vllm:tmpfs_num_failed_transfers_total",
        "vllm:nixl_num_failed_transfers_total",
        "vllm:nixl_num_declined_expired_reads_total",  # vLLM 0.35 counts a lease that ran out apart
    ),
}
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_SOURCES = {
    "computed_tokens": "local_compute",
    "cached_tokens": "local_cache_hit",
    "loaded_tokens": "external_kv_transfer",
}
_NAMES = (_BY_SOURCE, *(name for names in _SERIES.values() for name in names))


@dataclass(frozen=True)
class EngineMetrics:
    running: float = 0
    waiting: float = 0
    kv_use: float = 0
    steps: float = 0
    generated_tokens: float = 0
    preemptions: float = 0
    external_tokens: float = 0  # loads that were planned: no proof that they completed
    transfer_bytes: float = 0  # completed, as counted by the decode side
    transfer_seconds: float = 0
    transfers: float = 0
    failed_loads: float = 0
    shared_bytes: float = 0  # loaded from other engines' prefix caches
    shared_discards: float = 0
    # Prompt tokens, by where their KV came from.
    computed_tokens: float = 0
    cached_tokens: float = 0
    loaded_tokens: float = 0


def parse_metrics(text: str) -> EngineMetrics:
    # The supervisor polls this, and the histogram buckets that it would skip are most of the text.
    wanted = "\n".join(line for line in text.splitlines() if line.startswith(_NAMES))
    totals: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            key = sample.labels.get("source", "") if sample.name == _BY_SOURCE else sample.name
            totals[key] += sample.value
    values = {key: sum(totals[name] for name in names) for key, names in _SERIES.items()}
    return EngineMetrics(**values, **{key: totals[source] for key, source in _SOURCES.items()})
