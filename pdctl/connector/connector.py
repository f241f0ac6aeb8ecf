"""The class that vLLM loads. It only maps vLLM's hooks onto the protocol's parts."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import vllm
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from .borrower import SETTINGS_VARIABLE
from .device import DeviceCache, Pinning
from .folder import TransferError, ensure_private
from .groups import Blocks, Group, is_plain, read_groups
from .holder import Holder
from .index import OwnIndex
from .loader import Loader, SharedLoad
from .pool import CACHE, POOL, OwnPool
from .sharing import SharedCache, can_share, weights_stamp
from .staging import Stager
from .stats import TmpfsMetrics, TmpfsStats
from .tensors import geometry_of, move_to_pool, pages_of
from .transfers import Request, Transfers, Work

logger = init_logger("vllm.tmpfs_connector")

_FINISHED_NORMALLY = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
# How long a step waits for copies. One that is waited for has the core to itself, and its request starts
# a step sooner; running streams are held up only once, and for less than a CPU's token gap.
_IDLE_PATIENCE = 0.1
_BUSY_PATIENCE = 0.02
# This hook came after 0.27.1, and is the only way to report a failed load of anything but plain attention.
_IS_RECENT = hasattr(KVConnectorBase_V1, "get_transfer_results")


@dataclass
class RankInfo(KVConnectorHandshakeMetadata):
    layout: str
    pool: str | None  # its file's name
    staging_blocks: int | None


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
        self._groups = read_groups(kv_cache_config)
        self._staging_bytes = int(self._settings.get("staging_bytes", 0))
        if obstacle := _obstacle(vllm_config, self._groups, self._staging_bytes):
            raise NotImplementedError(f"The tmpfs connector {obstacle}. Set transfer.connector to nixl.")
        self._folder = Path(self._settings["path"])
        ensure_private(self._folder)
        if SETTINGS_VARIABLE in os.environ:  # here, since the scheduler's process needs it too
            from .spinning import shorten_spin_waits

            shorten_spin_waits()
        self._stats = TmpfsStats({})
        self._holder: Holder | Stager = Holder(self._folder)
        self._device: DeviceCache | None = None
        self._staging_blocks: int | None = None
        self._pool: OwnPool | None = None
        self._loader: Loader | None = None
        self._patience = 0.0
        self._failed_blocks: set[int] = set()
        self._failed_requests: set[str] = set()
        self._shared: SharedCache | None = None
        self._shared_loads: list[SharedLoad] = []
        self._shares = (
            vllm_config.cache_config.enable_prefix_caching
            and can_share(self._groups)
            and not (vllm_config.scheduler_config.async_scheduling or self._staging_bytes)
        )

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankInfo]) -> None:
        ranks = [info for _, info in sorted(metadata.items())]
        layout, pools = ranks[0].layout, [info.pool for info in ranks if info.pool]
        leased = [pool.removesuffix(POOL) for pool in pools if pool.endswith(POOL)]
        lease_seconds = float(self._settings.get("lease_seconds", 120))
        self._transfers = Transfers(
            self._folder, self._groups, lease_seconds, layout, leased, ranks[0].staging_blocks
        )
        if self._shares:
            layout += weights_stamp(self._vllm_config.model_config.model)
            index = OwnIndex(self._folder, layout, pools, self._kv_cache_config.num_blocks) if pools else None
            self._shared = SharedCache(self._folder, self._groups, layout, index)

    def held_tokens(self, request: Request) -> int:
        """For ShortestFirstScheduler."""
        return self._shared.held_tokens(request) if self._shared else 0

    def on_new_request(self, request: Request) -> None:
        self._transfers.prepare(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens: int | None = 0
        try:
            if self._kv_transfer_config.is_kv_consumer:
                tokens = self._transfers.claim(request, num_computed_tokens)
            else:
                self._transfers.forget(request)
        except TransferError as error:
            self._count_failure(request.request_id, str(error))
        if tokens is None:
            return None, False
        if self._shared:
            self._shared.begin(request, num_computed_tokens)
            tokens = tokens or self._shared.find(request)
        # Never synchronous: such a load enters the prefix cache before it is proven.
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        ids = blocks.get_block_ids()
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

    def request_finished_all_groups(
        self, request: Request, block_ids: Blocks
    ) -> tuple[bool, dict[str, Any] | None]:
        handle = None
        try:
            if request.status in _FINISHED_NORMALLY:
                handle = self._transfers.grant(request, block_ids)
        except (OSError, TransferError) as error:
            logger.warning("Can't grant a lease, so decode will compute %s: %s", request.request_id, error)
        self._transfers.finished(request)
        if self._shared:
            self._shared.finished(request)
        return handle is not None, handle

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """An old vLLM calls this one, and so does MultiConnector if one of its connectors knows no groups."""
        return self.request_finished_all_groups(request, [block_ids])

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        layers = [kv_caches[name] for name in sorted(kv_caches)]
        pages = pages_of(layers, self._kv_cache_config.num_blocks)
        roles, rank = self._kv_transfer_config, get_tensor_model_parallel_rank()
        if self._staging_bytes:
            self._device = DeviceCache(pages, _pinning())
            if roles.is_kv_producer:
                self._start_staging(self._device, rank)
        elif roles.is_kv_producer or self._settings.get("share_cache"):
            self._pool = move_to_pool(pages, self._folder, POOL if roles.is_kv_producer else CACHE)
        to_device = self._device.copy_in if self._device else None
        self._loader = Loader(
            self._folder, rank, geometry_of(pages), takes_leases=roles.is_kv_consumer, to_device=to_device
        )
        self._layout = _layout_digest(self._vllm_config, layers, self._groups)

    def _start_staging(self, device: DeviceCache, rank: int) -> None:
        blocks = self._staging_blocks = self._staging_bytes // device.block_bytes
        if blocks < len(self._groups):
            raise ValueError(
                f"A staging file of {self._staging_bytes} bytes holds no prompt: the shortest takes "
                f"{device.block_bytes * len(self._groups)}. Raise transfer.tmpfs.staging."
            )
        geometry = device.file_geometry(blocks)
        self._pool = OwnPool(self._folder, geometry, geometry.end)
        self._pool.publish()
        self._holder = Stager(self._folder, rank, blocks, partial(device.copy_out, self._pool))

    def get_handshake_metadata(self) -> RankInfo:
        return RankInfo(self._layout, self._pool.file if self._pool else None, self._staging_blocks)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """This comes before the step's own work, so staging need not wait for that."""
        super().bind_connector_metadata(connector_metadata)
        self._holder.hold(connector_metadata.work.holds)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        step = self._get_connector_metadata()
        # A device's step must not wait: it is short, and the copy does not compete for its cores.
        busy_patience = _BUSY_PATIENCE if step.work.loads and not self._device else 0
        self._patience = _IDLE_PATIENCE if step.idle else busy_patience
        if self._device and step.work.loads:
            self._device.follow_model()
        if self._loader:
            for load in step.work.loads:
                self._loader.start(load)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        outcomes = self._loader.collect(self._patience) if self._loader else []
        for outcome in outcomes:
            if is_plain(self._groups):  # vLLM keeps what came before the first bad block
                self._failed_blocks.update(outcome.load.target_blocks[outcome.valid_blocks :])
            elif outcome.error:
                self._failed_requests.add(outcome.load.request_id)
            if isinstance(outcome.load, SharedLoad):
                self._stats.add(shared_bytes=outcome.bytes, shared_discards=bool(outcome.error))
            elif outcome.error:
                self._count_failure(outcome.load.request_id, outcome.error)
            else:
                self._stats.add(
                    bytes_transferred=outcome.bytes, xfer_time_seconds=outcome.seconds, num_transfers=1
                )
        return self._holder.release(), {outcome.load.request_id for outcome in outcomes}

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        transfer_results = super().get_transfer_results(finished_req_ids)
        transfer_results.failed_recving, self._failed_requests = self._failed_requests, set()
        return transfer_results

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads are complete before their request is scheduled."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """The model writes straight into the pool file, or the finished prompt is staged."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""

    def shutdown(self) -> None:
        if self._loader:
            self._loader.close()
        if isinstance(self._holder, Stager):
            self._holder.close()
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


# Without this, vLLM gives a model that mixes kinds of attention one group, and keeps all tokens in it.
if _IS_RECENT:
    SupportsHMA.register(TmpfsConnector)


def _obstacle(config: Any, groups: list[Group], staging_bytes: int) -> str | None:
    parallel_config = config.parallel_config
    # These spread a block's tokens over several ranks.
    shards = parallel_config.decode_context_parallel_size * parallel_config.prefill_context_parallel_size
    obstacles = {
        "can't serve pipeline parallelism": parallel_config.pipeline_parallel_size > 1,
        "can't serve context parallelism": shards > 1,
        "needs staging_bytes on a device": config.device_config.device_type != "cpu" and not staging_bytes,
        "needs vLLM 0.32 or later for staging": staging_bytes and not _IS_RECENT,
        "needs vLLM 0.32 or later for windows and states": not (is_plain(groups) or _IS_RECENT),
        "can't speculate with windows or states": config.speculative_config and not is_plain(groups),
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def _pinning() -> Pinning:
    """vLLM's own, which knows each vendor's driver. It is private, so a release may have neither form."""
    with suppress(ImportError):  # from 0.36 on
        from vllm.v1.kv_offload.cpu.platforms.factory import get_device_runtime

        runtime = get_device_runtime()
        return Pinning(runtime.register_host, runtime.unregister_host)
    with suppress(ImportError):
        from vllm.v1.kv_offload.cpu.host_register import host_register, host_unregister

        return Pinning(host_register, host_unregister)
    logger.warning("This vLLM has no known way to pin the staging file, so copies will be slower.")
    return Pinning(pin=lambda address, size: False, unpin=lambda address: None)


def _progress(output: Any) -> tuple[dict[str, tuple[int, int]], dict[str, Blocks]]:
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
    return spans, {name: ids for name, ids in gains if ids and name not in resumed}


def _layout_digest(config: Any, layers: list[Any], groups: list[Group]) -> str:
    model = config.model_config
    facts = (
        (vllm.__version__, model.model, model.revision, model.quantization, model.dtype),
        (config.cache_config.cache_dtype, config.parallel_config.tensor_parallel_size),
        [(layer.dtype, layer.shape[1:], layer.stride()[1:]) for layer in layers],
        # A state's block size is the context length unless it is cached, and says nothing about its bytes.
        *[(group.kind, group.window, group.contents) for group in groups if not is_plain(groups)],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()
