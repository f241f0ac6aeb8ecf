"""Each engine's list of the whole blocks that it holds, by content, for its peers to read.

A record has a block's hash and a serial number. The owner clears it before the block is written, and
sets it only once the block is complete. So a reader that finds the same record before and after its copy
has copied what the hash names. Nothing is held for a reader, and a miss only costs computing the block.
"""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from .folder import TransferError, file_in, open_private
from .messages import Run
from .pool import CACHE, INDEX, POOL, create_locked, live_files

VERSION = 1
_HEADER_BYTES = 4096
_HASH_BYTES, _RECORD_BYTES = 24, 32


class OwnIndex:
    def __init__(self, folder: Path, layout: str, pools: Sequence[str], blocks: int) -> None:
        self.path, self._descriptor = create_locked(folder, INDEX)
        self._serial = 0
        self._listed: set[int] = set()
        # With its space reserved, no later write can fail and leave a stale record.
        os.posix_fallocate(self._descriptor, 0, _offset(blocks))
        header = {"version": VERSION, "layout": layout, "pools": list(pools)}
        os.pwrite(self._descriptor, json.dumps(header).encode(), 0)

    def publish(self, block: int, block_hash: bytes) -> None:
        self._serial += 1
        os.pwrite(self._descriptor, _key(block_hash) + self._serial.to_bytes(8, "little"), _offset(block))
        self._listed.add(block)

    def withdraw(self, blocks: Iterable[int]) -> None:
        for block in self._listed.intersection(blocks):
            os.pwrite(self._descriptor, bytes(_RECORD_BYTES), _offset(block))
            self._listed.remove(block)


class PeerIndexes:
    """What the living engines have listed, as it stood when this was made."""

    def __init__(self, folder: Path, layout: str, skip: Path | None = None) -> None:
        paths = (path for path in live_files(folder, INDEX) if path != skip)
        self._tables = {path: table for path in paths if (table := _read(path, layout))}

    def locate(self, hashes: Sequence[bytes]) -> list[Run]:
        """The blocks for the longest start of `hashes` that they hold between them."""
        runs: list[Run] = []
        while hashes and self._tables:
            offers = (_run_in(path, *table, hashes) for path, table in self._tables.items())
            longest = max(offers, key=lambda run: len(run.blocks[0]))
            if not longest.blocks[0]:
                break
            runs.append(longest)
            hashes = hashes[len(longest.blocks[0]) :]
        return runs


def _read(path: Path, layout: str) -> tuple[list[Path], bytes] | None:
    with suppress(OSError, ValueError, LookupError, TypeError, TransferError):
        with os.fdopen(open_private(path, os.O_RDONLY), "rb") as file:
            data = file.read()
        header = json.loads(data[:_HEADER_BYTES].partition(b"\0")[0])
        files = map(Path, header["pools"])
        pools = [file_in(path.parent, file.stem, CACHE if file.suffix == CACHE else POOL) for file in files]
        if (header["version"], header["layout"]) == (VERSION, layout) and all(map(Path.exists, pools)):
            return (pools, data) if pools else None
    return None


def _run_in(index: Path, pools: list[Path], data: bytes, hashes: Sequence[bytes]) -> Run:
    numbers, records, at = [], [], _HEADER_BYTES
    for key in map(_key, hashes):
        # A prompt's blocks mostly lie in a row, so the search starts at the last one.
        after = data.find(key, at)
        at = after if after >= 0 else data.rfind(key, _HEADER_BYTES, at)
        record = data[at : at + _RECORD_BYTES]
        if at < 0 or at % _RECORD_BYTES or not any(record[_HASH_BYTES:]):  # the last: read while written
            break
        numbers.append((at - _HEADER_BYTES) // _RECORD_BYTES)
        records.append(record)
    return Run(pools, [numbers] * len(pools), partial(_count_unchanged, index, records))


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
