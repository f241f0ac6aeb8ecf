"""The disk cache's folder: a file for each block, and an index that keeps their size within a limit.

It imports neither torch nor vLLM. Every call may wait for the disk, so keep it off an event loop, and every
failure is an OSError. Any number of engines, of any fingerprints, and other processes may use one folder.

    FOLDER/pdctl-kv-1/blocks/OWNER/NAME    see block_files.py; salts.py says what an owner is
    FOLDER/pdctl-kv-1/index.sqlite         each block's size and place in the order of eviction

A block is listed before its file gets any bytes, and its file is deleted before its row. So whatever a crash
leaves behind is counted. Readers go by the files alone, and take no lock.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .folder import ensure_private, open_private

if TYPE_CHECKING:
    import sqlite3

VERSION = 1
_REUSE_SECONDS = 6 * 3600  # a block that has been reused is evicted as if it had been used so much later
_ROW_BYTES = 512  # at least what a block takes of the index, its journal and the folder's listing
_FIXED_BYTES = 64 * 1024  # an empty index, and the folders
_PAGE_BYTES = 4096
_MOST_LEFT_FREE = 2**30  # the cache leaves this much of a disk to others, or a twentieth of a small one
_NOT_DAMAGE = ("disk", "unable to open", "locked", "readonly")  # in SQLite's operational errors

_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE blocks (name PRIMARY KEY, owner, size, depth, priority, used) WITHOUT ROWID;
CREATE INDEX eviction ON blocks (priority, depth DESC);
CREATE INDEX marks ON blocks (priority DESC, depth) WHERE size = {_ROW_BYTES};
CREATE TABLE owners (owner PRIMARY KEY, blocks DEFAULT 0, size DEFAULT 0, hits DEFAULT 0, tokens DEFAULT 0);
CREATE TABLE cleared (owner PRIMARY KEY, at);
CREATE TRIGGER added AFTER INSERT ON blocks BEGIN
    UPDATE owners SET blocks = blocks + (new.size > {_ROW_BYTES}), size = size + new.size
    WHERE owner = new.owner;
END;
CREATE TRIGGER removed AFTER DELETE ON blocks BEGIN
    UPDATE owners SET blocks = blocks - (old.size > {_ROW_BYTES}), size = size - old.size
    WHERE owner = old.owner;
END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_LIST = """INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?)
ON CONFLICT (name) DO UPDATE SET priority = max(priority, excluded.priority), used = excluded.used"""
# A request lists its whole chain, and what it reuses is a start of that. So no block's priority is below
# that of a block after it. Its own chain goes last, and only if that alone is too large.
_VICTIMS = (
    "SELECT name, owner, size FROM blocks WHERE used != ? ORDER BY priority, depth DESC LIMIT 256",
    "SELECT name, owner, size FROM blocks WHERE used = ? ORDER BY depth DESC LIMIT 256",
)
# The upper bound is for a clock that has been set back since.
_IS_CLEARED = "SELECT 1 FROM cleared WHERE owner IN (?, x'') AND at BETWEEN ? AND ?"

_Result = TypeVar("_Result")


class Entry(NamedTuple):
    name: bytes
    depth: int  # its position in its chain
    is_reused: bool


@dataclass(frozen=True)
class Usage:
    """Of one owner. Hits are counted since it was last cleared."""

    blocks: int  # files: a block of tokens has one for each tensor-parallel rank and cache group
    bytes: int
    hits: int  # prompts that were loaded, wholly or in part
    hit_tokens: int


class Store:
    def __init__(self, folder: Path, limit: int = 0) -> None:
        """This touches no file. Only `reserve` and `note` need the `limit`, in bytes.

        The folder may hold other things, and have any mode. Only our own private subfolder is ever changed.
        """
        self._folder, self._limit, self.root = folder, limit, folder / f"pdctl-kv-{VERSION}"
        self._blocks, self._index = self.root / "blocks", self.root / "index.sqlite"

    # For `pdctl cache` and /metrics. Neither creates a store.

    def usage(self) -> dict[str, Usage]:
        """By owner. It takes milliseconds, whatever the store's size."""
        query = "SELECT lower(hex(owner)), blocks, size, hits, tokens FROM owners"
        rows = self._change(lambda index: index.execute(query).fetchall()) if self.root.exists() else ()
        return {owner: Usage(*figures) for owner, *figures in rows}

    def clear(self, owner: str | None = None) -> None:
        """Delete one owner's blocks, marks and counts, or everyone's. Engines may be running.

        They write nothing more of the requests that have come so far, but keep what they have in memory.
        """

        def delete(index: sqlite3.Connection) -> None:
            key = bytes.fromhex(owner or "")
            _delete_folder(self._blocks / key.hex())
            for table in ("owners", "blocks"):
                index.execute(f"DELETE FROM {table} WHERE ? IN (owner, x'')", [key])
            index.execute("REPLACE INTO cleared VALUES (?, ?)", [key, time.time()])

        if self.root.exists():
            self._change(delete)

    # For routing. The proxy has no tokens, so it can't name blocks. It leaves its own marks among them.

    def note(self, owner: str, marks: Sequence[bytes], reused: int = 0) -> None:
        """Record that an engine has served a prompt, of which the first `reused` marks were cached.

        A mark stands for a start of the prompt, the shortest first. It must be the same in every process,
        and cover the salt and the fingerprint. Marks are evicted and cleared as blocks are, so one that is
        still here makes it likely that its blocks are. Each counts 512 bytes, so take one a block or fewer.
        """
        entries = [Entry(mark, depth, depth < reused) for depth, mark in enumerate(marks)]
        self.reserve(owner, entries, 0, time.time())

    def marks(self, most: int) -> list[bytes]:
        """Those that will be evicted last. Writers wait meanwhile, so ask at start and then rarely."""
        query = f"SELECT name FROM blocks WHERE size = {_ROW_BYTES} ORDER BY priority DESC, depth LIMIT ?"
        rows = (
            self._change(lambda index: index.execute(query, [most]).fetchall()) if self.root.exists() else ()
        )
        return [name for (name,) in rows]

    # For engines.

    def path(self, owner: str, name: bytes) -> str:
        return f"{self._blocks}/{owner}/{name.hex()}"

    def reserve(
        self, owner: str, chain: Sequence[Entry], file_bytes: int, used: float, arrived: float = inf
    ) -> int:
        """List a chain from its start, or mark it as used again, and evict to make room.

        Returns how many of its entries fit. Those now have a file, which is empty if it is new. A writer
        never creates one, so it can't bring back a block that has been evicted or cleared since.
        None fit if their request `arrived` before the owner was cleared.
        """
        size, key = file_bytes + -file_bytes % _PAGE_BYTES + _ROW_BYTES, bytes.fromhex(owner)
        rows = [(name, key, size, at, used + again * _REUSE_SECONDS, used) for name, at, again in chain]

        def add(index: sqlite3.Connection) -> int:
            if index.execute(_IS_CLEARED, [key, arrived, time.time()]).fetchall():
                return 0
            disk = shutil.disk_usage(self.root)
            spare = max(0, disk.free - min(_MOST_LEFT_FREE, disk.total // 20))
            limit = min(self._limit - _FIXED_BYTES, _size(index) + spare)
            if rows:
                index.execute("INSERT OR IGNORE INTO owners (owner) VALUES (?)", [key])
            index.executemany(_LIST, rows)
            lost = self._evict(index, _size(index) - limit, used)
            if file_bytes and rows:
                for folder in (self._blocks, self._blocks / owner):
                    folder.mkdir(mode=0o700, exist_ok=True)
                for entry in chain:
                    if entry.name not in lost:
                        with suppress(FileExistsError):
                            os.close(open_private(self.path(owner, entry.name), os.O_CREAT | os.O_EXCL))
            return next((count for count, entry in enumerate(chain) if entry.name in lost), len(chain))

        return self._change(add)

    def release(self, owner: str, names: Iterable[bytes]) -> None:
        """Give back the room of blocks that were reserved and could not be written."""
        self._change(lambda index: self._remove(index, [(name, bytes.fromhex(owner)) for name in names]))

    def count_hit(self, owner: str, tokens: int) -> None:
        query = "UPDATE owners SET hits = hits + 1, tokens = tokens + ? WHERE owner = ?"
        self._change(lambda index: index.execute(query, [tokens, bytes.fromhex(owner)]))

    def _evict(self, index: sqlite3.Connection, excess: int, used: float) -> set[bytes]:
        evicted: set[bytes] = set()
        for query in _VICTIMS:
            while excess > 0 and (rows := index.execute(query, [used]).fetchall()):
                victims = []
                for name, owner, size in rows:
                    if excess > 0:
                        victims.append((name, owner))
                        excess -= size
                self._remove(index, victims)
                evicted.update(name for name, _ in victims)
        return evicted

    def _remove(self, index: sqlite3.Connection, blocks: Sequence[tuple[bytes, bytes]]) -> None:
        for name, owner in blocks:
            Path(self.path(owner.hex(), name)).unlink(missing_ok=True)
        index.executemany("DELETE FROM blocks WHERE name = ?", [(name,) for name, _ in blocks])

    def _change(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """One transaction. Nothing stays open between two, so the folder may be deleted at any time."""
        import sqlite3  # some builds of Python lack it, and they must still run engines without a disk cache

        def transact() -> _Result:
            os.close(open_private(self._index, os.O_CREAT))
            # No write-ahead log: that maps a file, and a full disk would then be a bus error.
            with closing(sqlite3.connect(self._index)) as index, index:
                if index.execute("PRAGMA user_version").fetchone() != (VERSION,):
                    _delete_folder(self._blocks)  # nothing counts them any more
                    index.executescript(_SCHEMA)
                return work(index)

        with self._locked():
            try:
                return transact()
            except (sqlite3.DatabaseError, TypeError, AttributeError) as error:  # the last two: in a value
                is_operational = isinstance(error, sqlite3.OperationalError)
                if is_operational and any(words in str(error) for words in _NOT_DAMAGE):
                    raise OSError(f"{self._index}: {error}") from None
            self._index.unlink()
            try:
                return transact()
            except sqlite3.Error as error:
                raise OSError(f"{self._index}: {error}") from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """SQLite's own lock would cover neither the files nor the replacing of a damaged index."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.root.is_dir() and not self.root.is_symlink() and self.root.stat().st_mode & 0o077:
            self.root.chmod(0o700)  # Kubernetes opens a volume's files to the pod's group at each mount
        ensure_private(self.root)
        with os.fdopen(open_private(self.root / "lock", os.O_RDWR | os.O_CREAT), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _size(index: sqlite3.Connection) -> int:
    return int(index.execute("SELECT total(size) FROM owners").fetchone()[0])


def _delete_folder(folder: Path) -> None:
    def unless_gone(function: object, path: str, raised: tuple[object, BaseException, object]) -> None:
        if not isinstance(raised[1], FileNotFoundError):  # a reader deletes damaged files without the lock
            raise raised[1]

    shutil.rmtree(folder, onerror=unless_gone)
