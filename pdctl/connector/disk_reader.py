"""A worker's reading of blocks from the disk cache.

Threads read each file into a buffer of its own, and check it. Only the load's thread writes to the KV cache.
So a load can give up on a disk that hangs, and a read that ends later harms no block.
"""

import concurrent.futures
import ctypes
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, islice

from . import memory
from .block_files import HEADER_BYTES, BlockFiles
from .blocks import Geometry, Layer, plan_copies
from .folder import TransferError
from .messages import DiskRun
from .threads import rank_cpus, set_up_thread

_THREADS = 4  # enough to keep a disk busy while checksums are taken
_PATIENCE_SECONDS = 2.0  # how far a load may fall behind the pace of computing


class DiskReader:
    def __init__(self, files: BlockFiles, geometry: Geometry) -> None:
        self._files, self._geometry = files, geometry
        sizes = [layer.size for layer in geometry.layers]
        starts = accumulate(sizes, initial=HEADER_BYTES)
        self._in_file = Geometry(1, tuple(map(Layer, starts, sizes, sizes)))
        self._threads = ThreadPoolExecutor(_THREADS, "kv-read", set_up_thread, (rank_cpus(),))
        self._late: Future[bytes] | None = None

    def copy_in(self, run: DiskRun, targets: Sequence[int]) -> Iterator[int]:
        """Yields the bytes of each block, once it is in place."""
        if self._late and not self._late.done():
            raise TransferError("the disk has not answered an earlier read")
        names = run.blocks[self._files.rank]
        reads = (self._threads.submit(self._files.read, run.owner, name) for name in names)
        ahead, deadline = deque(islice(reads, _THREADS)), time.monotonic() + _PATIENCE_SECONDS
        try:
            for target in targets:
                # Time that it has gained earlier is no reason to wait longer for a disk that has stopped.
                deadline = min(deadline, time.monotonic() + _PATIENCE_SECONDS) + run.block_seconds
                data = ahead[0].result(max(0.0, deadline - time.monotonic()))
                ahead.popleft()
                ahead.extend(islice(reads, 1))
                source = self._in_file.shifted(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0)
                memory.copy(plan_copies(source, [0], self._geometry, [target]))
                yield self._files.block_bytes
        except concurrent.futures.TimeoutError:
            self._late = ahead[0]
            raise TransferError("reading is slower than computing") from None
        finally:
            for read in ahead:
                read.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
