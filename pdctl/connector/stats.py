"""The connector's counters, on their way from the workers to the engine's /metrics."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats
from vllm.logger import init_logger

logger = init_logger("vllm.tmpfs_connector")

COUNTERS = {
    "bytes_transferred": "Bytes of KV that were copied and then proven valid.",
    "xfer_time_seconds": "Time spent on those copies, summed over ranks.",
    "num_transfers": "Completed loads, summed over ranks.",
    "num_failed_transfers": "Transfers that were refused or found stale, and so computed again.",
    "first_tokens": "Answers that began with prefill's token, before their KV was loaded.",
    "shared_bytes": "Bytes of KV that were loaded from other engines' prefix caches, without a lease.",
    "shared_discards": "Such loads that a reused block cut short, summed over ranks.",
    # An idle engine reports its writes only with its next step.
    "disk_hits": "Prompts that were loaded from the disk cache, wholly or in part.",
    "disk_hit_tokens": "Tokens whose KV those loads brought.",
    "disk_read_bytes": "Bytes of KV that were read from the disk cache and found intact.",
    "disk_read_seconds": "Time spent on those reads, summed over ranks.",
    "disk_failed_loads": "Loads that a missing, damaged or late file cut short, summed over ranks.",
    "disk_slow_loads": "Loads that were slower than computing, summed over ranks. Each pauses loading.",
    "disk_written_bytes": "Bytes of KV that were written to the disk cache.",
    "disk_dropped_writes": "Prompts that lacked the time or room to be written, summed over ranks.",
    "disk_failed_writes": "Prompts whose writing ended in an error, summed over ranks.",
}


@dataclass
class TmpfsStats(KVConnectorStats):
    data: dict[str, Any]

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.data[name] = self.data.get(name, 0) + amount

    def aggregate(self, other: KVConnectorStats) -> "TmpfsStats":
        self.add(**other.data)
        return self

    def reduce(self) -> dict[str, float]:
        return {name: round(amount, 4) for name, amount in self.data.items()}

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data


def count_failure(stats: TmpfsStats, request_id: str, reason: str) -> None:
    logger.warning("Computing the prompt of %s here instead of loading it: %s", request_id, reason)
    stats.add(num_failed_transfers=1)


class TmpfsMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counters = {}
        for name, meaning in COUNTERS.items():
            counter = self._counter_cls(f"vllm:tmpfs_{name}", meaning, self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(amount)
