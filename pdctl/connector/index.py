"""Each engine's list of the whole blocks that it holds, by content, for its peers to read.

A record has a block's hash and a serial number. The owner clears it before the block is written, and
sets it only once the block is complete. So a reader that finds the same record before and after its copy
has copied what the hash names. Nothing is held for a reader, and a miss only costs computing the block.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from .folder import TransferError, file_in, open_private
from .messages import DiskRun, Run
from .pool import CACHE, INDEX, POOL, create_locked, live_files

VERSION = 1
_HEADER_BYTES = 4096
_HASH_BYTES, _RECORD_BYTES = 24, 32
_RECORD = struct.Struct(f"<{_HASH_BYTES}sQ")


class OwnIndex:
    def __init__(self, folder: Path, fingerprint: str, pools: Sequence[str], blocks: int) -> None:
        self.path, self._descriptor = create_locked(folder, INDEX)
        self._serial = 0
        self._listed: set[int] = set()
        # With its space reserved, no later write can fail and leave a stale record.
        os.posix_fallocate(self._descriptor, 0, _offset(blocks))
        header = {"version": VERSION, "layout": fingerprint, "pools": list(pools)}
        os.pwrite(self._descriptor, json.dumps(header).encode(), 0)

    def publish(self, block: int, block_hash: bytes) -> None:
        self._serial += 1
        os.pwrite(self._descriptor, _RECORD.pack(_key(block_hash), self._serial), _offset(block))
        self._listed.add(block)

    def withdraw(self, blocks: Iterable[int]) -> None:
        for block in self._listed.intersection(blocks):
            os.pwrite(self._descriptor, bytes(_RECORD_BYTES), _offset(block))
            self._listed.remove(block)

    def withdraw_all(self) -> None:
        self.withdraw(self._listed)


class Table(Protocol):
    """A source of blocks."""

    def block_of(self, key: bytes) -> int | None: ...

    def run(self, blocks: list[int]) -> Run | DiskRun: ...


@dataclass
class _Table:
    """One peer's index."""

    path: Path
    pools: list[Path]
    records: bytes
    is_searched: bool = False

    def block_of(self, key: bytes) -> int | None:
        # Most prompts miss at their first block, and one scan costs far less than the dictionary.
        is_first, self.is_searched = not self.is_searched, True
        return None if is_first and self.records.find(key) < 0 else self._blocks.get(key)

    def run(self, blocks: list[int]) -> Run:
        records = [self.records[block * _RECORD_BYTES : (block + 1) * _RECORD_BYTES] for block in blocks]
        return Run(self.pools, [blocks] * len(self.pools), partial(_count_unchanged, self.path, records))

    @cached_property
    def _blocks(self) -> dict[bytes, int]:
        # A record without a serial number is clear, or was read while it was written.
        return {key: block for block, (key, serial) in enumerate(_RECORD.iter_unpack(self.records)) if serial}


class PeerIndexes:
    """What the living engines of one fingerprint have listed, as it stood when this was made."""

    def __init__(
        self, folder: Path, fingerprint: str, skip: Path | None = None, disk: Table | None = None
    ) -> None:
        """The disk comes last, since it is the slowest."""
        paths = (path for path in live_files(folder, INDEX) if path != skip)
        self._tables = [table for table in (*(_read(path, fingerprint) for path in paths), disk) if table]

    def locate(self, hashes: Iterable[bytes]) -> list[Run | DiskRun]:
        """The blocks for the longest start of `hashes` that they hold between them."""
        runs: list[tuple[Table, list[int]]] = []
        for key in map(_key, hashes):
            if runs and (block := runs[-1][0].block_of(key)) is not None:
                runs[-1][1].append(block)
                continue
            offers = ((table, [at]) for table in self._tables if (at := table.block_of(key)) is not None)
            if not (offer := next(offers, None)):
                break
            runs.append(offer)
        return [table.run(blocks) for table, blocks in runs]


def group_key(block_hash: bytes, group: int) -> bytes:
    return _key(hashlib.sha256(block_hash + f"/{group}".encode()).digest() if group else block_hash)


def record_of(index: Path, block: int, key: bytes) -> bytes | None:
    """A block's record, if it is listed under this key."""
    with os.fdopen(open_private(index, os.O_RDONLY), "rb") as file:
        record = os.pread(file.fileno(), _RECORD_BYTES, _offset(block))
    return record if record.startswith(key) and any(record[_HASH_BYTES:]) else None


def _read(path: Path, fingerprint: str) -> _Table | None:
    unreadable = (OSError, ValueError, LookupError, TypeError, TransferError)
    with suppress(*unreadable), os.fdopen(open_private(path, os.O_RDONLY), "rb") as file:
        header = json.loads(file.read(_HEADER_BYTES).partition(b"\0")[0])
        if (header["version"], header["layout"]) != (VERSION, fingerprint):
            return None
        names = map(Path, header["pools"])
        pools = [file_in(path.parent, name.stem, CACHE if name.suffix == CACHE else POOL) for name in names]
        records = file.read()
        if pools and all(map(Path.exists, pools)) and not len(records) % _RECORD_BYTES:
            return _Table(path, pools, records)
    return None


def _count_unchanged(index: Path, records: Sequence[bytes], pool: Path, blocks: Sequence[int]) -> int:
    with os.fdopen(open_private(index, os.O_RDONLY), "rb") as file:
        for count, block in enumerate(blocks):
            if os.pread(file.fileno(), _RECORD_BYTES, _offset(block)) != records[count]:
                return count
    return len(blocks)


def _key(block_hash: bytes) -> bytes:
    return bytes(block_hash[:_HASH_BYTES]).ljust(_HASH_BYTES, b"\xff")


def _offset(block: int) -> int:
    return _HEADER_BYTES + block * _RECORD_BYTES
