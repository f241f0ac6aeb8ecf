"""The class that vLLM loads, in the scheduler and in each worker. It hands each hook to that side."""

import os
from collections.abc import Callable
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA

from . import LENDING_VARIABLE
from .folder import ensure_private
from .groups import Blocks
from .messages import RankInfo, Work
from .scheduler_side import SchedulerSide
from .settings import HAS_TRANSFER_RESULTS, Settings
from .sharing import can_share
from .stats import TmpfsMetrics, TmpfsStats
from .tensors import leave_untouched
from .transfers import Request
from .worker_side import WorkerSide


class TmpfsConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings, self._stats = Settings(vllm_config, kv_cache_config), TmpfsStats({})
        ensure_private(self._settings.folder)
        self._restore: Callable[[], None] = lambda: None
        if role is KVConnectorRole.WORKER and self._settings.moves_cache:
            self._restore = leave_untouched({each.size for each in kv_cache_config.kv_cache_tensors})
        if role is KVConnectorRole.SCHEDULER and self._settings.disk and can_share(self._settings.groups):
            _retain_windows(kv_cache_config)
        if LENDING_VARIABLE in os.environ:  # here, since the scheduler's process needs it too
            from .spinning import shorten_spin_waits

            shorten_spin_waits()

    # In the scheduler. vLLM calls the first of these before any other.

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankInfo]) -> None:
        ranks = [info for _, info in sorted(metadata.items())]
        self._scheduler = SchedulerSide(self._settings, ranks, self._stats)

    def held_tokens(self, request: Request) -> int | None:
        """For ShortestFirstScheduler. None: ask again later."""
        return self._scheduler.shared.held_tokens(request) if self._scheduler.shared else 0

    def on_new_request(self, request: Request) -> None:
        self._scheduler.added(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        # Never synchronous: such a load enters the prefix cache before it is proven.
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Work:
        return self._scheduler.take_work(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.stepped(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: Blocks
    ) -> tuple[bool, dict[str, Any] | None]:
        handle = self._scheduler.finished(request, block_ids)
        return handle is not None, handle

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """An old vLLM calls this one, and so does MultiConnector if one of its connectors knows no groups."""
        return self.request_finished_all_groups(request, [block_ids])

    def reset_cache(self) -> bool:
        if self._scheduler.shared:
            self._scheduler.shared.reset()
        return True

    # In each worker. Here too the first comes first.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._restore()
        self._worker = WorkerSide(self._settings, get_tensor_model_parallel_rank(), kv_caches, self._stats)

    def get_handshake_metadata(self) -> RankInfo:
        return self._worker.info

    def bind_connector_metadata(self, connector_metadata: Work) -> None:
        """This comes before the step's own work, so staging need not wait for that."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.holder.hold(connector_metadata.holds)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        loaded = self._worker.finished_loads()
        return self._worker.holder.release(), loaded

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        transfer_results = super().get_transfer_results(finished_req_ids)
        transfer_results.failed_recving, self._worker.failed_requests = self._worker.failed_requests, set()
        return transfer_results

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._worker.failed_blocks = self._worker.failed_blocks, set()
        return failed

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads are complete before their request is scheduled."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """The model writes straight into the pool file, or the finished prompt is staged."""

    def wait_for_save(self) -> None:
        """No step waits for the disk cache."""

    # In both.

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()

    def get_kv_connector_stats(self) -> TmpfsStats | None:
        stats = TmpfsStats(self._stats.data)
        self._stats.reset()
        return None if stats.is_empty() else stats

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TmpfsStats:
        return TmpfsStats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> TmpfsMetrics:
        return TmpfsMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _retain_windows(kv_cache_config: Any) -> None:
    """By default vLLM reuses a block as soon as it leaves the window, and so before it is on disk.

    The scheduler reads this after it has made its connector. None lets them age like any other block.
    """
    if getattr(kv_cache_config, "prefix_cache_retention_interval", None) == 0:
        kv_cache_config.prefix_cache_retention_interval = None


# Without this, vLLM gives a model that mixes kinds of attention one group, and keeps all tokens in it.
if HAS_TRANSFER_RESULTS:
    SupportsHMA.register(TmpfsConnector)
