"""One rank's blocks in the disk cache. A file has a header, the block's bytes by layer, and a CRC-32 of both.

The header has the format's version and the block's name, so a file from elsewhere is told from the right one.
The checksum is written last, and only a file of the full size counts as there.
"""

import fcntl
import hashlib
import os
import stat
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .folder import TransferError, open_private
from .store import VERSION, Store

_HEADER, _CHECKSUM = struct.Struct("<8sQ32sQ8x"), struct.Struct("<I")
HEADER_BYTES = _HEADER.size


@dataclass(frozen=True)
class BlockFiles:
    store: Store
    fingerprint: str  # it covers the blocks' layout, and the attention kernel that packs them
    rank: int
    block_bytes: int

    @property
    def file_bytes(self) -> int:
        return HEADER_BYTES + self.block_bytes + _CHECKSUM.size

    def name(self, owner: str, key: bytes) -> bytes:
        """`key` is as in an index: it covers the salt, the tokens so far, the adapter and the cache group."""
        return hashlib.sha256(f"{self.fingerprint}/{self.rank}/{owner}/".encode() + key).digest()

    def has(self, owner: str, name: bytes) -> bool:
        try:
            return self._is_whole(os.lstat(self.store.path(owner, name)))
        except OSError:
            return False

    def read(self, owner: str, name: bytes) -> bytes:
        """The whole file. A damaged one is deleted, so that the block is written again."""
        path = self.store.path(owner, name)
        with os.fdopen(open_private(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            if not self._is_whole(os.fstat(file.fileno())):
                raise TransferError("a file is incomplete")
            try:
                data = file.readall()
            except OSError:  # as for a bad sector
                data = b""
        checksum = _CHECKSUM.pack(zlib.crc32(memoryview(data)[: -_CHECKSUM.size]))
        if len(data) == self.file_bytes and data.startswith(self._header(name)) and data.endswith(checksum):
            return data
        with suppress(OSError):
            Path(path).unlink()
        raise TransferError("a file is damaged")

    def write(self, owner: str, name: bytes, fetch: Callable[[], bytearray | None]) -> int | None:
        """Fill the file that `Store.reserve` has made. Returns the bytes written, or None if `fetch` did.

        Engines often hold the same block. One that finds another at work waits, since it would otherwise
        go on to the next block of a chain that may yet break off here.
        """
        path = self.store.path(owner, name)
        with os.fdopen(open_private(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if self._is_whole(os.fstat(file.fileno())):
                return 0
            if (block := fetch()) is None:
                return None
            header = self._header(name)
            file.truncate()
            file.writelines((header, block, _CHECKSUM.pack(zlib.crc32(block, zlib.crc32(header)))))
            file.flush()
            # This starts the writeback now, at our own low priority. The kernel's would have the usual one.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return len(block)

    def _header(self, name: bytes) -> bytes:
        return _HEADER.pack(b"pdctl-kv", VERSION, name, self.block_bytes)

    def _is_whole(self, status: os.stat_result) -> bool:
        is_ours = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
        return is_ours and status.st_size == self.file_bytes
