"""A worker's copying of blocks out of other engines' pools and the disk cache, off the step's thread."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import memory
from .blocks import Geometry, plan_copies
from .disk_reader import DiskReader
from .folder import TransferError
from .messages import DiskRun, Load
from .pool import POOL, PeerPool, is_live, live_files
from .threads import rank_cpus, set_up_thread

_WATCH_SECONDS = 1.0
# A few threads fill the memory bus or the socket link; more only take cores from the step.
_MAX_COPY_THREADS = 4
_CPUS_PER_COPY_THREAD = 4

CopyIn = Callable[[PeerPool, Sequence[int], Sequence[int]], int]  # from its blocks to ours; gives the bytes


@dataclass
class Outcome:
    load: Load
    bytes: int = 0  # from pools
    seconds: float = 0.0
    error: str | None = None
    valid_blocks: int = 0  # the targets, from the first on, that hold what they should
    disk_blocks: int = 0  # of those
    disk_bytes: int = 0
    has_disk_failed: bool = False


class Loader:
    def __init__(
        self,
        folder: Path,
        rank: int,
        geometry: Geometry,
        fingerprint: str = "",
        *,
        takes_leases: bool = True,
        to_device: CopyIn | None = None,
        disk: DiskReader | None = None,
    ) -> None:
        self._disk = disk
        self._takes_leases, self._to_device = takes_leases, to_device
        self._folder, self._rank, self._geometry = folder, rank, geometry
        self._fingerprint = fingerprint
        self._pools: dict[Path, PeerPool] = {}
        self._pools_lock = threading.Lock()
        self._pending: dict[Future[Outcome], Load] = {}
        self._closed = threading.Event()
        # New threads inherit the caller's one core, since OpenMP has bound it.
        cpus = rank_cpus()
        self._width = max(1, min(_MAX_COPY_THREADS, len(cpus) // _CPUS_PER_COPY_THREAD))
        self._queue = ThreadPoolExecutor(1, "kv-load", set_up_thread, (cpus,))
        # A slow disk must not hold up a hand-over.
        self._disk_queue = ThreadPoolExecutor(1, "kv-disk", set_up_thread, (cpus,))
        self._helpers = ThreadPoolExecutor(_MAX_COPY_THREADS - 1, "kv-copy", set_up_thread, (cpus,))
        threading.Thread(target=self._watch_pools, args=(cpus,), name="kv-pools", daemon=True).start()

    def start(self, load: Load) -> None:
        self._pending[(self._disk_queue if load.disk_runs else self._queue).submit(self._load, load)] = load

    def collect(self, timeout: float) -> list[Outcome]:
        """The loads that have stopped writing, each exactly once."""
        if not self._pending:
            return []
        quick = [future for future, load in self._pending.items() if not load.disk_runs]
        wait(quick or self._pending, timeout)
        done = [future for future in self._pending if future.done()]
        for future in done:
            del self._pending[future]
        return [future.result() for future in done]

    def close(self) -> None:
        self._closed.set()
        self._queue.shutdown(cancel_futures=True)
        self._disk_queue.shutdown(cancel_futures=True)
        self._helpers.shutdown()
        if self._disk:
            self._disk.close()

    def _load(self, load: Load) -> Outcome:
        """Check, copy, check. What came before a lost block is kept."""
        started, outcome = time.perf_counter(), Outcome(load)
        try:
            if sum(len(run.blocks[self._rank]) for run in load.runs) != len(load.target_blocks):
                raise TransferError("its source does not hold the blocks that are asked for")
            for run in load.runs:
                targets = load.target_blocks[outcome.valid_blocks :][: len(run.blocks[self._rank])]
                if isinstance(run, DiskRun):
                    self._read(run, targets, outcome)
                    continue
                pool, listed = run.pools[self._rank], run.blocks[self._rank]
                blocks = listed[: run.check(pool, listed)]
                copied = self._copy(pool, blocks, targets[: len(blocks)])
                valid = run.check(pool, blocks)
                outcome.valid_blocks += valid
                outcome.bytes += copied * valid // max(1, len(blocks))
                if valid < len(listed):
                    raise TransferError("a block was reused, or its engine stopped, during the copy")
        except (TransferError, OSError) as failure:
            outcome.error = str(failure)
        outcome.seconds = time.perf_counter() - started
        return outcome

    def _read(self, run: DiskRun, targets: Sequence[int], outcome: Outcome) -> None:
        assert self._disk
        outcome.has_disk_failed = True
        for size in self._disk.copy_in(run, targets):
            outcome.valid_blocks += 1
            outcome.disk_blocks += 1
            outcome.disk_bytes += size
        outcome.has_disk_failed = False

    def _copy(self, path: Path, source_blocks: Sequence[int], target_blocks: Sequence[int]) -> int:
        pool = self._pool(path)
        if self._to_device:
            return self._to_device(pool, source_blocks, target_blocks)
        copies = plan_copies(pool.geometry, source_blocks, self._geometry, target_blocks)
        shares = [copies[index :: self._width] for index in range(self._width)]
        helped = [self._helpers.submit(memory.copy, share) for share in shares[1:]]
        memory.copy(shares[0])
        for future in helped:
            future.result()
        return sum(copy.size for copy in copies)

    def _pool(self, path: Path) -> PeerPool:
        with self._pools_lock:
            if path not in self._pools:
                self._pools[path] = PeerPool(path, self._fingerprint, pinnable=bool(self._to_device))
            return self._pools[path]

    def _watch_pools(self, cpus: set[int]) -> None:
        """Drop dead pools, whose memory a mapping would keep. A decode also maps prefills' ahead of use."""
        set_up_thread(cpus)
        warm: set[Path] = set()
        while True:
            with suppress(OSError):
                with self._pools_lock:
                    self._pools = {path: pool for path, pool in self._pools.items() if is_live(path)}
                live = set(live_files(self._folder, POOL) if self._takes_leases else ())
                for path in live - warm:
                    with suppress(TransferError):  # as for another fingerprint's
                        self._pool(path).fault_in()
                warm = live
            if self._closed.wait(_WATCH_SECONDS):
                return
