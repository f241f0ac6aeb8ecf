"""The system calls on raw memory. They go through ctypes, which lets go of the GIL; `mmap`'s do not."""

import ctypes
import mmap
import os
from collections.abc import Iterable

from .blocks import Copy

# Linux 5.14 and later. Older kernels refuse them, and fault pages in on first use.
POPULATE_READ, POPULATE_WRITE = 22, 23
# One call holds the address space's lock, which would stall a running step.
_ADVICE_CHUNK = 32 * 2**20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t


def map_file(descriptor: int, size: int, *, writable: bool) -> int:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address: int = _libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    advise(address, size, mmap.MADV_HUGEPAGE)
    return address


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def advise(address: int, size: int, advice: int) -> None:
    """Advise on the whole pages within a range, as far as the kernel agrees."""
    start = address + -address % mmap.PAGESIZE
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    for chunk in range(start, end, _ADVICE_CHUNK):
        if _libc.madvise(chunk, min(_ADVICE_CHUNK, end - chunk), advice):
            return


def copy(copies: Iterable[Copy]) -> None:
    for target, source, size in copies:
        ctypes.memmove(target, source, size)
