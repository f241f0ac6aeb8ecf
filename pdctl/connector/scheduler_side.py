"""The connector in an engine's scheduler. It decides what is held and loaded, and touches no KV.

With data parallelism each rank has a scheduler of its own, and so is one more peer in the folder.
"""

import time
from typing import Any

from vllm.v1.request import RequestStatus

from .adapters import LoadedAdapters
from .block_files import BlockFiles
from .disk_lookup import DiskCache
from .first_token import FirstTokens, forget_queueing
from .folder import TransferError
from .groups import Blocks, is_plain
from .index import OwnIndex
from .messages import Load, RankInfo, Work
from .pool import POOL
from .settings import HAS_TRANSFER_RESULTS, Settings
from .sharing import SharedCache, can_share
from .stats import TmpfsStats, count_failure, logger
from .transfers import Request, Transfers, has_first_token, has_flag

_FINISHED_NORMALLY = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class SchedulerSide:
    def __init__(self, settings: Settings, ranks: list[RankInfo], stats: TmpfsStats) -> None:
        self._settings, self._stats = settings, stats
        config, folder, groups = settings.config, settings.folder, settings.groups
        fingerprint, pools = ranks[0].fingerprint, [info.pool for info in ranks if info.pool]
        leased = [pool.removesuffix(POOL) for pool in pools if pool.endswith(POOL)]
        self.transfers = Transfers(
            folder, groups, settings.lease_seconds, fingerprint, leased, ranks[0].staging_blocks
        )
        self.adapters = LoadedAdapters([info.adapter_log for info in ranks if info.adapter_log])
        self.shared: SharedCache | None = None
        self._shared_loads: list[Load] = []
        self._index: OwnIndex | None = None
        self._step_tokens: list[int] = []
        is_excluded = config.scheduler_config.async_scheduling or settings.staging_bytes
        if config.cache_config.enable_prefix_caching and can_share(groups) and not is_excluded:
            disk = None
            if store := settings.disk:
                files = [
                    BlockFiles(store, fingerprint, rank, info.block_bytes) for rank, info in enumerate(ranks)
                ]
                disk = DiskCache(files, groups)
            self._index = OwnIndex(folder, fingerprint, pools, settings.blocks) if pools or disk else None
            self.shared = SharedCache(
                folder, groups, fingerprint, self._index, self.adapters.is_current, disk
            )
        elif settings.disk:
            logger.warning("The disk cache is off, since this engine can't share its prefix cache.")
        self._first_tokens = FirstTokens(config, fingerprint)
        # Before vLLM 0.32 the core is another. With windows or states, prefill stops short of the last token.
        self._hands_on_tokens = HAS_TRANSFER_RESULTS and is_plain(groups)
        if self._hands_on_tokens and settings.is_consumer:
            self._first_tokens.watch_arrivals()

    def added(self, request: Request) -> None:
        self.adapters.salt(request)
        self.transfers.prepare(request)
        if self.shared and not has_flag(request, "do_remote_prefill"):
            self.shared.look_on_disk(request)
        if has_first_token(request):
            self._stats.add(first_tokens=1)

    def loadable_tokens(self, request: Request, computed_tokens: int) -> int | None:
        """Under the request's lease, or else from peers and the disk. None: ask again later."""
        tokens: int | None = 0
        try:
            if self._settings.is_consumer:
                tokens = self.transfers.claim(request, computed_tokens)
            else:
                self.transfers.forget(request)
        except TransferError as error:
            count_failure(self._stats, request.request_id, str(error))
        if self.shared and tokens is not None:
            self.shared.begin(request, computed_tokens)
            return tokens or self.shared.find(request)
        return tokens

    def allocated(self, request: Request, blocks: Blocks, loaded_tokens: int) -> None:
        forget_queueing(request)
        self.transfers.load(request, blocks, loaded_tokens)
        if self.shared and (load := self.shared.allocated(request, blocks, loaded_tokens)):
            self._shared_loads.append(load)

    def take_work(self, scheduler_output: Any) -> Work:
        self._first_tokens.stepped_at = time.monotonic()
        work = self.transfers.take_work()
        if self.shared:
            self.shared.step(*_progress(scheduler_output))
            work.loads += self._shared_loads
            self._shared_loads = []
            if self.shared.disk and self._index:
                work.saves, work.index = self.shared.disk.take_saves(), self._index.path
                self._step_tokens = list(scheduler_output.num_scheduled_tokens.values())
        # An expert model's data-parallel ranks step together, so one that waits holds up all their streams.
        # vLLM tells each rank of a dense model that it is alone.
        steps_alone = self._settings.config.parallel_config.data_parallel_size == 1
        work.is_idle = steps_alone and not scheduler_output.total_num_scheduled_tokens
        return work

    def stepped(self, connector_output: Any) -> None:
        self.transfers.loaded(connector_output.finished_recving or ())
        if self.shared and (disk := self.shared.disk):
            disk.time_step(self._step_tokens, time.monotonic() - self._first_tokens.stepped_at)
            if (stats := connector_output.kv_connector_stats) and stats.data.get("disk_slow_loads"):
                disk.pause()

    def finished(self, request: Request, blocks: Blocks) -> dict[str, Any] | None:
        """The handle for decode, if the request's blocks are now held."""
        handle = None
        try:
            if request.status in _FINISHED_NORMALLY and self.adapters.is_current(request):
                handle = self.transfers.grant(request, blocks)
        except (OSError, TransferError) as error:
            logger.warning("Can't grant a lease, so decode will compute %s: %s", request.request_id, error)
        if handle and self._hands_on_tokens:
            handle |= self._first_tokens.offer(request)
        self.transfers.finished(request)
        if self.shared:
            self.shared.finished(request)
        return handle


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
