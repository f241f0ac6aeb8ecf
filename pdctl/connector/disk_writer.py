"""The process that writes one worker's blocks to the disk cache, at low priority. `saver.py` runs it.

A thread won't do: one of low priority can lose its core while it holds the GIL, and the step then waits with
it. The process reads the worker's memory as a peer reads a pool: it checks the index before and after.
"""

import ctypes
import os
import pickle
import platform
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .block_files import BlockFiles
from .blocks import Geometry
from .index import group_key, record_of
from .messages import Hit, Save
from .store import Entry

_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273, "s390x": 282}  # libc lacks it
_THIS_PROCESS, _IDLE_CLASS = 1, 3 << 13
# It gets 2% of a core that a step wants. SCHED_IDLE would give it 0.3%, and a busy engine reuses its blocks
# sooner than they are written at that pace.
_NICENESS = 17


@dataclass(frozen=True)
class Writer:
    files: BlockFiles
    geometry: Geometry  # of addresses in the worker
    memory: int  # a descriptor of the worker's /proc/self/mem, which no limit on ptrace affects

    def do(self, job: Save | Hit | None, index: Path | None) -> tuple[Counter[str], str]:
        """What to count, and an error if there was one. No job: only apply the limit, which may be new."""
        counts: Counter[str] = Counter()
        try:
            if isinstance(job, Hit):
                self.files.store.count_hit(job.owner, job.tokens)
            elif job and index:
                self._save(job, index, counts)
            else:
                self.files.store.reserve("", [], 0, 0)
        except OSError as error:
            return counts + Counter(disk_failed_writes=1), str(error)
        return counts, ""

    def _save(self, save: Save, index: Path, counts: Counter[str]) -> None:
        store, owner, chain, missing = self.files.store, save.owner, [], {}
        for position, key, block, is_needed in _blocks_of(save):
            name = self.files.name(owner, key)
            if not self.files.has(owner, name):
                if record_of(index, block, key):
                    missing[name] = (key, block, is_needed)
                elif is_needed:
                    counts["disk_dropped_writes"] = 1
                    break
                else:
                    continue
            chain.append(Entry(name, position, position < save.reused))
        fitting = store.reserve(owner, chain, self.files.file_bytes, save.at, save.arrived) if chain else 0
        try:
            for name in [entry.name for entry in chain[:fitting] if entry.name in missing]:
                key, block, is_needed = missing[name]
                written = None
                with suppress(FileNotFoundError):  # it has been evicted or cleared
                    written = self.files.write(owner, name, partial(self._fetch, index, block, key))
                if written is not None:
                    counts["disk_written_bytes"] += written
                    del missing[name]
                elif is_needed:
                    break
        finally:
            if missing:
                counts["disk_dropped_writes"] = 1
                store.release(owner, [name for name in missing if not self.files.has(owner, name)])

    def _fetch(self, index: Path, block: int, key: bytes) -> bytearray | None:
        """None if the engine has begun to use the block for something else."""
        record, data = record_of(index, block, key), bytearray(self.files.block_bytes)
        rest = memoryview(data)
        for start, stride, size in self.geometry.layers:
            if os.preadv(self.memory, [rest[:size]], start + block * stride) != size:
                return None  # the worker has ended
            rest = rest[size:]
        return data if record and record == record_of(index, block, key) else None


def _blocks_of(save: Save) -> Iterator[tuple[int, bytes, int, bool]]:
    for position, block_hash in enumerate(save.hashes):
        for group, is_needed in enumerate(save.is_needed):
            yield position, group_key(block_hash, group), save.blocks[group][position], is_needed


def main() -> None:
    with suppress(OSError):  # some sandboxes have no such policy
        os.nice(_NICENESS)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # so that its waking stops no step
    if call := _IOPRIO_SET.get(platform.machine()):
        ctypes.CDLL(None).syscall(call, _THIS_PROCESS, 0, _IDLE_CLASS)
    with suppress(EOFError, BrokenPipeError):  # the worker has ended
        writer: Writer = pickle.load(sys.stdin.buffer)
        while True:
            os.write(sys.stdout.fileno(), pickle.dumps(writer.do(*pickle.load(sys.stdin.buffer))))
