"""The class that vLLM loads. It only maps vLLM's hooks onto the protocol's parts."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import vllm
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)
from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from .borrower import SETTINGS_VARIABLE
from .folder import TransferError, ensure_private
from .holder import Holder
from .index import OwnIndex
from .loader import Loader, SharedLoad
from .pool import CACHE, POOL, OwnPool
from .sharing import SharedCache, weights_stamp
from .stats import TmpfsMetrics, TmpfsStats
from .tensors import geometry_of, move_to_pool
from .transfers import Request, Transfers, Work, wants

logger = init_logger("vllm.tmpfs_connector")

_FINISHED_NORMALLY = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
# How long a step waits for copies. One that is waited for has the core to itself, and its request starts
# a step sooner; running streams are held up only once, and for less than a CPU's token gap.
_IDLE_PATIENCE = 0.1
_BUSY_PATIENCE = 0.02


@dataclass
class RankInfo(KVConnectorHandshakeMetadata):
    layout: str
    pool: str | None  # its file's name


@dataclass
class Step(KVConnectorMetadata):
    work: Work
    idle: bool


class TmpfsConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = vllm_config.kv_transfer_config.kv_connector_extra_config
        if "path" not in self._settings:
            raise ValueError("TmpfsConnector needs a folder on a tmpfs: set kv_connector_extra_config.path")
        if (
            len(kv_cache_config.kv_cache_groups) != 1
            or vllm_config.parallel_config.pipeline_parallel_size > 1
        ):
            raise NotImplementedError(
                "The tmpfs connector can't serve hybrid models or pipeline parallelism. "
                "Set transfer.connector to nixl."
            )
        self._folder = Path(self._settings["path"])
        ensure_private(self._folder)
        if SETTINGS_VARIABLE in os.environ:  # here, since the scheduler's process needs it too
            from .spinning import shorten_spin_waits

            shorten_spin_waits()
        group = kv_cache_config.kv_cache_groups[0]
        # In vLLM 0.35 a group has a spec for each layer, and the block size is its own.
        self._block_size = getattr(group, "kv_cache_spec", group).block_size
        self._stats = TmpfsStats({})
        self._holder = Holder(self._folder)
        self._pool: OwnPool | None = None
        self._loader: Loader | None = None
        self._patience = 0.0
        self._failed_blocks: set[int] = set()
        self._shared: SharedCache | None = None
        self._shared_loads: list[SharedLoad] = []
        self._shares = vllm_config.cache_config.enable_prefix_caching and not (
            vllm_config.scheduler_config.async_scheduling
        )

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankInfo]) -> None:
        ranks = [info for _, info in sorted(metadata.items())]
        layout, pools = ranks[0].layout, [info.pool for info in ranks if info.pool]
        leased = [pool.removesuffix(POOL) for pool in pools if pool.endswith(POOL)]
        lease_seconds = float(self._settings.get("lease_seconds", 120))
        self._transfers = Transfers(self._folder, self._block_size, lease_seconds, layout, leased)
        if self._shares:
            layout += weights_stamp(self._vllm_config.model_config.model)
            index = OwnIndex(self._folder, layout, pools, self._kv_cache_config.num_blocks) if pools else None
            self._shared = SharedCache(self._folder, self._block_size, layout, index)

    def held_tokens(self, request: Request) -> int:
        """For ShortestFirstScheduler."""
        return self._shared.held_tokens(request) if self._shared else 0

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = 0
        try:
            if self._kv_transfer_config.is_kv_consumer:
                tokens = self._transfers.claim(request, num_computed_tokens)
            else:
                self._transfers.forget(request)
        except TransferError as error:
            self._count_failure(request.request_id, str(error))
        if self._shared:
            self._shared.begin(request, num_computed_tokens)
            tokens = tokens or self._shared.find(request)
        # Never synchronous: such a load enters the prefix cache before it is proven.
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        ids = blocks.get_block_ids()[0]
        self._transfers.load(request, ids, num_external_tokens)
        if self._shared and (load := self._shared.allocated(request, ids, num_external_tokens)):
            self._shared_loads.append(load)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        work = self._transfers.take_work()
        if self._shared:
            self._shared.step(*_progress(scheduler_output))
            work.loads += self._shared_loads
            self._shared_loads = []
        return Step(work, idle=not scheduler_output.total_num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        self._transfers.loaded(connector_output.finished_recving or ())

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        self._transfers.forget(request)
        if self._shared:
            self._shared.finished(request)
        if not wants(request, "do_remote_decode") or request.status not in _FINISHED_NORMALLY:
            return False, None
        try:
            handle = self._transfers.grant(request, block_ids)
        except OSError as error:
            logger.warning("Can't write a lease, so decode will compute %s: %s", request.request_id, error)
            return False, None
        return handle is not None, handle

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        layers = [kv_caches[name] for name in sorted(kv_caches)]
        blocks = self._kv_cache_config.num_blocks
        roles = self._kv_transfer_config
        if roles.is_kv_producer or self._settings.get("share_cache"):
            self._pool = move_to_pool(layers, blocks, self._folder, POOL if roles.is_kv_producer else CACHE)
        rank, geometry = get_tensor_model_parallel_rank(), geometry_of(layers, blocks)
        self._loader = Loader(self._folder, rank, geometry, takes_leases=roles.is_kv_consumer)
        self._layout = _layout_digest(self._vllm_config, layers)

    def get_handshake_metadata(self) -> RankInfo:
        return RankInfo(self._layout, self._pool.file if self._pool else None)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        step = self._get_connector_metadata()
        self._holder.hold(step.work.holds)
        self._patience = _IDLE_PATIENCE if step.idle else _BUSY_PATIENCE if step.work.loads else 0
        if self._loader:
            for load in step.work.loads:
                self._loader.start(load)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        outcomes = self._loader.collect(self._patience) if self._loader else []
        for outcome in outcomes:
            self._failed_blocks.update(outcome.load.target_blocks[outcome.valid_blocks :])
            if isinstance(outcome.load, SharedLoad):
                self._stats.add(shared_bytes=outcome.bytes, shared_discards=bool(outcome.error))
            elif outcome.error:
                self._count_failure(outcome.load.request_id, outcome.error)
            else:
                self._stats.add(
                    bytes_transferred=outcome.bytes, xfer_time_seconds=outcome.seconds, num_transfers=1
                )
        return self._holder.release(), {outcome.load.request_id for outcome in outcomes}

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads are complete before their request is scheduled."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """The model writes straight into the pool file."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""

    def shutdown(self) -> None:
        if self._loader:
            self._loader.close()
        if self._pool:
            self._pool.retire()

    # In both.

    def get_kv_connector_stats(self) -> TmpfsStats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, TmpfsStats({})
        return stats

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TmpfsStats:
        return TmpfsStats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> TmpfsMetrics:
        return TmpfsMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def _count_failure(self, request_id: str, reason: str) -> None:
        logger.warning("Computing the prompt of %s here instead of loading it: %s", request_id, reason)
        self._stats.add(num_failed_transfers=1)


def _progress(output: Any) -> tuple[dict[str, tuple[int, int]], dict[str, list[int]]]:
    """By request: its computed tokens before and after this step, and the blocks that it has gained."""
    cached = output.scheduled_cached_reqs
    before = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
    before |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
    spans = {
        name: (before[name], before[name] + count) for name, count in output.num_scheduled_tokens.items()
    }
    # A resumed request lists all of its blocks, which update_state_after_alloc has seen.
    # From vLLM 0.34 on, it is among the new ones.
    resumed = getattr(cached, "resumed_req_ids", ())
    gains = zip(cached.req_ids, cached.new_block_ids, strict=True)
    return spans, {name: ids[0] for name, ids in gains if ids and name not in resumed}


def _layout_digest(config: Any, layers: list[Any]) -> str:
    model = config.model_config
    facts = (
        (vllm.__version__, model.model, model.revision, model.quantization, model.dtype),
        (config.cache_config.cache_dtype, config.parallel_config.tensor_parallel_size),
        [(layer.dtype, layer.shape[1:], layer.stride()[1:]) for layer in layers],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()
