"""Decode's side of a worker: copy leased blocks out of prefills' pools, off the step's thread."""

import os
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import memory
from .blocks import Geometry, plan_copies
from .folder import TransferError
from .lease import Leases
from .pool import PeerPool, is_live, live_pools

_WATCH_SECONDS = 1.0
# A few threads fill the memory bus or the socket link; more only take cores from the step.
_MAX_COPY_THREADS = 4
_CPUS_PER_COPY_THREAD = 4


@dataclass(frozen=True)
class Load:
    request_id: str
    lease: str
    pools: Sequence[str]  # by rank
    source_blocks: Sequence[int]
    target_blocks: Sequence[int]


@dataclass(frozen=True)
class Outcome:
    load: Load
    bytes: int = 0
    seconds: float = 0
    error: str | None = None


class Loader:
    def __init__(self, folder: Path, rank: int, geometry: Geometry) -> None:
        self._folder, self._rank, self._geometry = folder, rank, geometry
        self._leases = Leases(folder)
        self._pools: dict[str, PeerPool] = {}
        self._pools_lock = threading.Lock()
        self._pending: list[Future[Outcome]] = []
        self._closed = threading.Event()
        # New threads inherit the caller's one core, since OpenMP has bound it.
        cpus = _rank_cpus()
        self._width = max(1, min(_MAX_COPY_THREADS, len(cpus) // _CPUS_PER_COPY_THREAD))
        self._queue = ThreadPoolExecutor(1, "kv-load", _set_up_thread, (cpus,))
        self._helpers = ThreadPoolExecutor(_MAX_COPY_THREADS - 1, "kv-copy", _set_up_thread, (cpus,))
        threading.Thread(target=self._watch_pools, args=(cpus,), name="kv-pools", daemon=True).start()

    def start(self, load: Load) -> None:
        self._pending.append(self._queue.submit(self._load, load))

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

    def _load(self, load: Load) -> Outcome:
        started = time.perf_counter()
        try:
            name = load.pools[self._rank]
            self._check_promise(load.lease, name)
            pool = self._pool(name)
            copies = plan_copies(pool.geometry, load.source_blocks, self._geometry, load.target_blocks)
            shares = [copies[index :: self._width] for index in range(self._width)]
            helped = [self._helpers.submit(memory.copy, share) for share in shares[1:]]
            memory.copy(shares[0])
            for future in helped:
                future.result()
            self._check_promise(load.lease, name)
        except (TransferError, OSError) as error:
            return Outcome(load, error=str(error))
        return Outcome(load, sum(copy.size for copy in copies), time.perf_counter() - started)

    def _check_promise(self, lease: str, pool: str) -> None:
        if not self._leases.exists(lease):
            raise TransferError("the lease has ended")
        if not is_live(self._folder, pool):
            raise TransferError("the prefill that made it has stopped, or its pool file is gone")

    def _pool(self, name: str) -> PeerPool:
        with self._pools_lock:
            if name not in self._pools:
                self._pools[name] = PeerPool(self._folder, name)
            return self._pools[name]

    def _watch_pools(self, cpus: set[int]) -> None:
        """Map pools ahead of use, and drop dead ones: a mapping would keep their memory."""
        _set_up_thread(cpus)
        warm: set[str] = set()
        while True:
            with suppress(OSError):
                live = live_pools(self._folder)
                with self._pools_lock:
                    self._pools = {name: pool for name, pool in self._pools.items() if name in live}
                for name in live - warm:
                    with suppress(TransferError):
                        self._pool(name).fault_in()
                warm = live
            if self._closed.wait(_WATCH_SECONDS):
                return


def _rank_cpus() -> set[int]:
    """The cores that vLLM has listed for this worker's OpenMP threads, which may not exist yet."""
    for name in ("KMP_AFFINITY", "GOMP_CPU_AFFINITY", "OMP_PLACES"):
        if listed := re.search(r"(?:^|[\[{])(\d+(?:[, ]\d+)*)(?:$|[\]}]$)", os.environ.get(name, "")):
            return set(map(int, re.split("[, ]", listed[1])))
    return os.sched_getaffinity(0)


def _set_up_thread(cpus: set[int]) -> None:
    """By its name, the pinning check tells it from a compute thread."""
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text(threading.current_thread().name)
