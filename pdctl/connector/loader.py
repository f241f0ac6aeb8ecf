"""A worker's copying of blocks out of other engines' pools, off the step's thread."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import memory
from .blocks import Geometry, plan_copies
from .folder import TransferError, file_in
from .index import BlockRun
from .lease import Leases
from .pool import CACHE, POOL, PeerPool, is_live, live_files
from .threads import rank_cpus, set_up_thread

_WATCH_SECONDS = 1.0
# A few threads fill the memory bus or the socket link; more only take cores from the step.
_MAX_COPY_THREADS = 4
_CPUS_PER_COPY_THREAD = 4

CopyIn = Callable[[PeerPool, Sequence[int], Sequence[int]], int]  # from its blocks to ours; gives the bytes


@dataclass(frozen=True)
class Load:
    """Of a prompt that prefill holds under a lease."""

    request_id: str
    lease: str
    pools: Sequence[str]  # by rank
    source_blocks: Sequence[Sequence[int]]  # by rank
    target_blocks: Sequence[int]


@dataclass(frozen=True)
class SharedLoad:
    """Of blocks that peers have listed, and may reuse at any moment."""

    request_id: str
    runs: Sequence[BlockRun]
    target_blocks: Sequence[int]


@dataclass(frozen=True)
class Outcome:
    load: Load | SharedLoad
    bytes: int = 0
    seconds: float = 0
    error: str | None = None
    valid_blocks: int = 0  # the targets, from the first on, that hold what they should


class Loader:
    def __init__(
        self,
        folder: Path,
        rank: int,
        geometry: Geometry,
        *,
        takes_leases: bool = True,
        to_device: CopyIn | None = None,
    ) -> None:
        self._takes_leases, self._to_device = takes_leases, to_device
        self._folder, self._rank, self._geometry = folder, rank, geometry
        self._leases = Leases(folder)
        self._pools: dict[Path, PeerPool] = {}
        self._pools_lock = threading.Lock()
        self._pending: list[Future[Outcome]] = []
        self._closed = threading.Event()
        # New threads inherit the caller's one core, since OpenMP has bound it.
        cpus = rank_cpus()
        self._width = max(1, min(_MAX_COPY_THREADS, len(cpus) // _CPUS_PER_COPY_THREAD))
        self._queue = ThreadPoolExecutor(1, "kv-load", set_up_thread, (cpus,))
        self._helpers = ThreadPoolExecutor(_MAX_COPY_THREADS - 1, "kv-copy", set_up_thread, (cpus,))
        threading.Thread(target=self._watch_pools, args=(cpus,), name="kv-pools", daemon=True).start()

    def start(self, load: Load | SharedLoad) -> None:
        if isinstance(load, Load):
            self._pending.append(self._queue.submit(self._load_leased, load))
        else:
            self._pending.append(self._queue.submit(self._load_shared, load))

    def collect(self, patience: float) -> list[Outcome]:
        """The loads that have stopped writing, each exactly once."""
        if not self._pending:
            return []
        done, _ = wait(self._pending, patience)
        self._pending = [future for future in self._pending if future not in done]
        return [future.result() for future in done]

    def close(self) -> None:
        self._closed.set()
        self._queue.shutdown(cancel_futures=True)
        self._helpers.shutdown()

    def _load_leased(self, load: Load) -> Outcome:
        started = time.perf_counter()
        try:
            pool = file_in(self._folder, load.pools[self._rank], POOL)
            check_promise(self._leases, load.lease, pool)
            size = self._copy(pool, load.source_blocks[self._rank], load.target_blocks)
            check_promise(self._leases, load.lease, pool)
        except (TransferError, OSError) as error:
            return Outcome(load, error=str(error))
        return Outcome(load, size, time.perf_counter() - started, valid_blocks=len(load.target_blocks))

    def _load_shared(self, load: SharedLoad) -> Outcome:
        """What came before a lost block is kept."""
        started, done, size, error = time.perf_counter(), 0, 0, None
        for run in load.runs:
            count = len(run.blocks)
            try:
                name, _, kind = run.pools[self._rank].partition(".")
                pool = file_in(self._folder, name, CACHE if f".{kind}" == CACHE else POOL)
                copied = self._copy(pool, run.blocks, load.target_blocks[done : done + count])
            except (TransferError, OSError) as failure:
                error = str(failure)
                break
            valid = run.still_valid(self._folder)
            done, size = done + valid, size + copied * valid // count
            if valid < count:
                error = "a block was reused, or its engine stopped, during the copy"
                break
        return Outcome(load, size, time.perf_counter() - started, error, done)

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
                self._pools[path] = PeerPool(path, pinnable=bool(self._to_device))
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
                    with suppress(TransferError):
                        self._pool(path).fault_in()
                warm = live
            if self._closed.wait(_WATCH_SECONDS):
                return


def check_promise(leases: Leases, lease: str, pool: Path) -> None:
    if not leases.exists(lease):
        raise TransferError("the lease has ended")
    if not is_live(pool):
        raise TransferError("the prefill that made it has stopped, or its pool file is gone")
