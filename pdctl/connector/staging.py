"""Prefill's side of a worker whose cache is on a device: copy finished prompts into the staging file.

The file is a pool like any other, but holds only the prompts in flight. A prompt's blocks on the device are
free once they are copied, and its blocks in the file once its lease is gone.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from .holder import Holder
from .lease import Leases
from .messages import Hold
from .threads import rank_cpus, set_up_thread

# How often to look for ended leases: while a prompt waits for room, and otherwise.
_FULL_SECONDS, _IDLE_SECONDS = 0.002, 1.0

CopyOut = Callable[[Sequence[int], Sequence[int]], None]  # from the cache's blocks to the file's


class Stager:
    """Takes a Holder's place. It has its own thread, since an idle engine makes no steps."""

    def __init__(self, folder: Path, rank: int, blocks: int, copy_out: CopyOut) -> None:
        self._rank, self._copy_out = rank, copy_out
        self._leases, self._holder = Leases(folder), Holder(folder)
        self._free = set(range(blocks))
        self._waiting: dict[str, Hold] = {}  # by lease, oldest first
        self._staged: dict[str, list[int]] = {}  # by lease
        self._arrived: deque[Hold] = deque()
        self._released: deque[str] = deque()
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, args=(rank_cpus(),), name="kv-stage", daemon=True)
        self._thread.start()

    def hold(self, holds: Iterable[Hold]) -> None:
        self._arrived.extend(holds)
        if self._arrived:
            self._wake.set()

    def release(self) -> set[str]:
        """The requests whose blocks vLLM may free, each exactly once."""
        if not (self._thread.is_alive() or self._is_closed):
            raise RuntimeError("Copying KV into the staging file failed; the cause is logged above.")
        return {self._released.popleft() for _ in range(len(self._released))}

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _run(self, cpus: set[int]) -> None:
        set_up_thread(cpus)
        while True:
            self._wake.clear()
            if self._is_closed:
                return
            self._update_holds()
            # Strictly in order: ranks that staged different prompts could each wait for the other.
            oldest = next(iter(self._waiting.values()), None)
            if oldest and sum(map(len, oldest.blocks)) <= len(self._free):
                self._stage(self._waiting.pop(oldest.lease))
            else:
                self._wake.wait(_FULL_SECONDS if oldest else _IDLE_SECONDS)

    def _update_holds(self) -> None:
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        self._holder.hold(arrived)
        self._waiting.update((hold.lease, hold) for hold in arrived)
        for hold in self._holder.take_ended():
            self._free.update(self._staged.pop(hold.lease, ()))
            if self._waiting.pop(hold.lease, None):
                self._released.append(hold.request_id)

    def _stage(self, hold: Hold) -> None:
        sources = list(chain(*hold.blocks))
        targets = self._staged[hold.lease] = sorted(self._free)[: len(sources)]  # mostly in a row
        self._free.difference_update(targets)
        self._copy_out(sources, targets)
        rest = iter(targets)
        with suppress(OSError):  # the lease has ended, so decode computes the prompt
            self._leases.mark_staged(
                hold.lease, self._rank, [list(islice(rest, len(g))) for g in hold.blocks]
            )
        self._released.append(hold.request_id)
