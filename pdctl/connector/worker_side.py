"""The connector in each worker. It owns the rank's pool file, and copies what the scheduler asks for."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import vllm

from .adapters import AdapterLog
from .block_files import BlockFiles
from .device import DeviceCache, Pinning
from .disk_reader import DiskReader
from .fingerprint import digest, engine_facts, process_start, weights_stamp
from .groups import is_plain
from .holder import Holder
from .loader import Loader, Outcome
from .messages import Hit, RankInfo, Work
from .pool import CACHE, POOL, OwnPool
from .saver import Saver
from .settings import Settings
from .staging import Stager
from .stats import TmpfsStats, count_failure, logger
from .tensors import geometry_of, move_to_pool, pages_of

# How long a step waits for copies. One that is waited for has the core to itself, and its request starts
# a step sooner; running streams are held up only once, and for less than a CPU's token gap.
_IDLE_WAIT_SECONDS = 0.1
_BUSY_WAIT_SECONDS = 0.02
_NOISE_SECONDS = 0.1  # a load that loses less against computing says nothing about the disk


class WorkerSide:
    def __init__(self, settings: Settings, rank: int, kv_caches: dict[str, Any], stats: TmpfsStats) -> None:
        """`rank` is tensor-parallel: it reads the same rank of any peer."""
        self._settings, self._stats, self._rank = settings, stats, rank
        self.failed_blocks: set[int] = set()
        self.failed_requests: set[str] = set()
        self._wait_seconds = 0.0
        folder, layers = settings.folder, [kv_caches[name] for name in sorted(kv_caches)]
        pages = pages_of(layers, settings.blocks)
        config = settings.config
        fingerprint = digest(
            settings.kv_identity,
            vllm.__version__,
            weights_stamp(config.model_config, process_start()),
            engine_facts(config, settings.groups, kv_caches),
        )
        self._device = DeviceCache(pages, _pinning()) if settings.staging_bytes else None
        self.holder: Holder | Stager = Holder(folder)
        self._pool, staging_blocks = None, None
        if settings.moves_cache:
            self._pool = move_to_pool(pages, folder, POOL if settings.is_producer else CACHE, fingerprint)
        elif self._device and settings.is_producer:
            self._pool = _staging_file(settings, self._device, fingerprint)
            staging_blocks = self._pool.geometry.blocks
            self.holder = Stager(folder, rank, staging_blocks, partial(self._device.copy_out, self._pool))
        to_device = self._device.copy_in if self._device else None
        geometry, reader, self._saver = geometry_of(pages), None, None
        block_bytes = sum(layer.size for layer in geometry.layers)
        if settings.disk and not self._device:
            files = BlockFiles(settings.disk, fingerprint, rank, block_bytes)
            reader, self._saver = DiskReader(files, geometry), Saver(folder, files, geometry, logger.warning)
        self._loader = Loader(
            folder,
            rank,
            geometry,
            fingerprint,
            takes_leases=settings.is_consumer,
            to_device=to_device,
            disk=reader,
        )
        pool = self._pool.file if self._pool else None
        adapter_log = _log_adapters(folder) if config.lora_config else None
        self.info = RankInfo(fingerprint, pool, staging_blocks, adapter_log, block_bytes)

    def start_loads(self, work: Work) -> None:
        # A device's step must not wait: it is short, and the copy does not compete for its cores.
        # No step with work of its own waits for the disk.
        has_copies = any(not load.disk_runs for load in work.loads)
        busy_wait = _BUSY_WAIT_SECONDS if has_copies and not self._device else 0
        self._wait_seconds = _IDLE_WAIT_SECONDS if work.is_idle else busy_wait
        if self._device and work.loads:
            self._device.wait_for_model()
        for load in work.loads:
            self._loader.start(load)
        if self._saver:
            for save in work.saves:
                self._saver.add(save, work.index)

    def finished_loads(self) -> set[str]:
        """Their requests, each exactly once. Those that failed are noted too."""
        outcomes = self._loader.collect(self._wait_seconds)
        for outcome in outcomes:
            self._record(outcome)
        for counts in self._saver.take_counts() if self._saver else ():
            self._stats.add(**counts)
        return {outcome.load.request_id for outcome in outcomes}

    def close(self) -> None:
        self._loader.close()
        if self._saver:
            self._saver.close()
        if isinstance(self.holder, Stager):
            self.holder.close()
        if self._pool:
            self._pool.delete()
        if self.info.adapter_log:
            self.info.adapter_log.unlink(missing_ok=True)

    def _record(self, outcome: Outcome) -> None:
        load = outcome.load
        if is_plain(self._settings.groups):  # vLLM keeps what came before the first bad block
            self.failed_blocks.update(load.target_blocks[outcome.valid_blocks :])
        elif outcome.error:
            self.failed_requests.add(load.request_id)
        if load.disk_runs:
            self._record_disk(outcome)
        if not load.is_leased:
            is_discarded = bool(outcome.error) and not outcome.has_disk_failed
            self._stats.add(shared_bytes=outcome.bytes, shared_discards=is_discarded)
        elif outcome.error:
            count_failure(self._stats, load.request_id, outcome.error)
        else:
            self._stats.add(
                bytes_transferred=outcome.bytes, xfer_time_seconds=outcome.seconds, num_transfers=1
            )

    def _record_disk(self, outcome: Outcome) -> None:
        load, run = outcome.load, outcome.load.disk_runs[0]
        computing = (outcome.valid_blocks + outcome.has_disk_failed) * run.block_seconds
        self._stats.add(
            disk_read_bytes=outcome.disk_bytes,
            disk_read_seconds=outcome.seconds,
            disk_failed_loads=outcome.has_disk_failed,
            disk_slow_loads=outcome.seconds > computing + _NOISE_SECONDS,
        )
        if outcome.has_disk_failed:
            logger.warning("Computing part of %s that the disk cache had: %s", load.request_id, outcome.error)
        is_kept = outcome.disk_blocks and (is_plain(self._settings.groups) or not outcome.error)
        if is_kept and self._saver and self._rank == 0:
            tokens = load.tokens * outcome.disk_blocks // len(load.target_blocks)
            self._stats.add(disk_hits=1, disk_hit_tokens=tokens)
            self._saver.add(Hit(run.owner, tokens))


def _staging_file(settings: Settings, device: DeviceCache, fingerprint: str) -> OwnPool:
    shortest = device.block_bytes * len(settings.groups)
    if settings.staging_bytes < shortest:
        raise ValueError(
            f"A staging file of {settings.staging_bytes} bytes holds no prompt: the shortest takes "
            f"{shortest}. Raise transfer.tmpfs.staging."
        )
    geometry = device.file_geometry(settings.staging_bytes // device.block_bytes)
    pool = OwnPool(settings.folder, geometry, geometry.end)
    pool.publish(fingerprint)
    return pool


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


def _log_adapters(folder: Path) -> Path:
    from vllm.lora.utils import get_adapter_absolute_path
    from vllm.lora.worker_manager import WorkerLoRAManager

    log = AdapterLog(folder)
    log.watch(WorkerLoRAManager, get_adapter_absolute_path)
    return log.path
