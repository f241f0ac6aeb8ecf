"""Pool files. Each holds one rank's KV cache or staged prompts, and its owner keeps it locked for life.

Readers hold a lock of another kind, which does not conflict with the owner's. It belongs to the open file,
and so lasts exactly as long as their mapping.
"""

import fcntl
import json
import os
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import memory
from .blocks import Geometry, Layer
from .folder import TransferError, file_in, new_name, open_private
from .lease import Leases

POOL = ".pool"  # prefill's, on which it grants leases
CACHE = ".cache"  # decode's, which is read only through its index
INDEX = ".index"
TEAM = ".team"  # an engine's threads, for lending
ADAPTERS = ".adapters"  # what one worker has loaded
WRITES = ".writes"  # has a worker's process id while it has blocks to write to disk, and is else empty
_UNFINISHED = ".reserving"
HEADER_BYTES = 2 * 2**20  # keeps the blocks aligned to huge pages
_OFD_GETLK, _OFD_SETLK = 36, 37  # not every build of Python names them
_RANGE_LOCK = struct.Struct("hhqqi0q")  # struct flock


class OwnPool:
    """A new pool. Its memory may be touched only after `publish`, which makes sure that it exists."""

    def __init__(self, folder: Path, geometry: Geometry, size: int, suffix: str = POOL) -> None:
        free_dead_pools(folder, patience=0)
        self._path, self._descriptor = create_locked(folder, _UNFINISHED)
        self.name, self.file = self._path.stem, self._path.stem + suffix
        self._geometry = geometry
        self._size = HEADER_BYTES + size
        os.ftruncate(self._descriptor, self._size)
        self._base = memory.map_file(self._descriptor, self._size, writable=True)
        self.address = self._base + HEADER_BYTES
        self.geometry = geometry.shifted(self.address)

    def publish(self, fingerprint: str = "") -> None:
        # Faulting first gets huge pages where the kernel gives them on advice. It fails quietly on a
        # full tmpfs; fallocate then says so, where a later write would be a bus error.
        memory.advise(self._base, self._size, memory.POPULATE_WRITE)
        try:
            os.posix_fallocate(self._descriptor, 0, self._size)
        except OSError as error:
            self._path.unlink()
            raise RuntimeError(
                f"The tmpfs at {self._path.parent} has no room for a KV pool of {self._size >> 20} MiB "
                f"({error.strerror}). Enlarge it, or lower kv_cache (with staging, the staging size)."
            ) from None
        header = {
            "blocks": self._geometry.blocks,
            "layers": self._geometry.layers,
            "fingerprint": fingerprint,
        }
        os.pwrite(self._descriptor, json.dumps(header).encode(), 0)
        self._path = self._path.rename(self._path.with_name(self.file))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)


class PeerPool:
    """Another engine's pool, mapped to read. The last reference unmaps it, so never during a copy."""

    def __init__(self, path: Path, fingerprint: str = "", *, pinnable: bool = False) -> None:
        """Drivers pin only memory that could be written."""
        try:
            with os.fdopen(open_private(path, os.O_RDWR if pinnable else os.O_RDONLY), "rb") as file:
                header = json.loads(file.read(HEADER_BYTES).partition(b"\0")[0])
                if header["fingerprint"] != fingerprint:
                    raise TransferError("the pool has another fingerprint")
                geometry = Geometry(header["blocks"], tuple(Layer(*layer) for layer in header["layers"]))
                self._size = os.fstat(file.fileno()).st_size
                if min(map(min, geometry.layers)) < 0 or HEADER_BYTES + geometry.end > self._size:
                    raise ValueError("its blocks lie outside the file")
                fcntl.fcntl(file, _OFD_SETLK, _whole_file(fcntl.F_RDLCK))
                self._base = memory.map_file(file.fileno(), self._size, writable=pinnable)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise TransferError(f"the pool is unreadable: {error}") from None
        weakref.finalize(self, memory.unmap, self._base, self._size).atexit = False
        self.address = self._base + HEADER_BYTES
        self.geometry = geometry.shifted(self.address)

    def fault_in(self) -> None:
        """A cold mapping copies at less than half the speed."""
        memory.advise(self._base, self._size, memory.POPULATE_READ)


def create_locked(folder: Path, suffix: str) -> tuple[Path, int]:
    """A new file, and the descriptor that marks it as a living engine's."""
    path = file_in(folder, new_name(), suffix)
    with _listing_lock(folder):
        descriptor = open_private(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return path, descriptor


def live_files(folder: Path, *suffixes: str) -> list[Path]:
    return [path for suffix in suffixes for path in sorted(folder.glob(f"*{suffix}")) if is_live(path)]


def is_live(path: Path) -> bool:
    try:
        with os.fdopen(open_private(path, os.O_RDONLY), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def free_dead_pools(folder: Path, patience: float) -> bool:
    """Delete the files of engines that have ended, and wait for their memory. False if a reader keeps some.

    vLLM checks its node's free memory before it makes a connector, so this must run before the engine does.
    """
    if not folder.is_dir():
        return True
    with _listing_lock(folder):
        suffixes = (POOL, CACHE, INDEX, TEAM, ADAPTERS, WRITES, _UNFINISHED)
        files = [path for suffix in suffixes for path in folder.glob(f"*{suffix}")]
        dead = [path for path in files if not is_live(path)]
        Leases(folder).end_orphans({path.stem for path in live_files(folder, POOL)})
    deadline = time.monotonic() + patience
    while (is_mapped := any(map(_has_reader, dead))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for path in dead:
        path.unlink(missing_ok=True)
    return not is_mapped


@contextmanager
def _listing_lock(folder: Path) -> Iterator[None]:
    """Without it, a new pool could be taken for a dead one before its owner has locked it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _has_reader(path: Path) -> bool:
    with suppress(OSError), os.fdopen(open_private(path, os.O_RDONLY), "rb") as file:
        holder = fcntl.fcntl(file, _OFD_GETLK, _whole_file(fcntl.F_WRLCK))
        return bool(_RANGE_LOCK.unpack(holder)[0] != fcntl.F_UNLCK)
    return False


def _whole_file(kind: int) -> bytes:
    return _RANGE_LOCK.pack(kind, os.SEEK_SET, 0, 0, 0)
