"""Copies between a KV cache on a device and staging files. It is plain torch, so a CPU can play the device.

In a staging file a block's pages lie together. A batch of blocks is gathered on the device, and then crosses
the bus in as few pieces as the file's free blocks allow.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch

from .blocks import Geometry, Layer, check_copy, merge_neighbours
from .folder import TransferError
from .pool import OwnPool, PeerPool
from .tensors import bytes_at, geometry_of

_BATCH_BYTES = 32 * 2**20  # of the device's memory, which vLLM has not set aside
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}

Pool = OwnPool | PeerPool


class Pinning(NamedTuple):
    pin: Callable[[int, int], bool]  # an address and a size; unpinned memory works too, but more slowly
    unpin: Callable[[int], None]


class DeviceCache:
    def __init__(self, pages: Sequence[torch.Tensor], pinning: Pinning) -> None:
        self._geometry, self._device, self._pinning = geometry_of(pages), pages[0].device, pinning
        self._sizes = [layer.size for layer in self._geometry.layers]
        self.block_bytes = sum(self._sizes)
        # Indexing moves one element at a time, so wider ones are faster.
        word = math.gcd(8, *(number for layer in self._geometry.layers for number in layer))
        self._pages = [page.view(_WORDS[word]) for page in pages]
        shape = (max(1, _BATCH_BYTES // self.block_bytes), self.block_bytes // word)
        self._batch = torch.empty(shape, dtype=_WORDS[word], device=self._device)
        self._parts = self._batch.split([size // word for size in self._sizes], dim=1)
        self._stream = None if self._device.type == "cpu" else torch.Stream(self._device)
        self._files: weakref.WeakKeyDictionary[Pool, torch.Tensor] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def file_geometry(self, blocks: int) -> Geometry:
        starts = accumulate(self._sizes, initial=0)
        layers = (
            Layer(start, self.block_bytes, size) for start, size in zip(starts, self._sizes, strict=False)
        )
        return Geometry(blocks, tuple(layers))

    def wait_for_model(self) -> None:
        """On the model's thread. Later copies wait for its work so far, which may touch their blocks."""
        if self._stream:
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))

    def copy_out(self, pool: Pool, sources: Sequence[int], targets: Sequence[int]) -> None:
        with self._copying(pool) as file:
            for blocks, runs in self._batches(sources, targets):
                for page, part in zip(self._pages, self._parts, strict=True):
                    part[: len(blocks)] = page.index_select(0, blocks)
                for in_batch, in_file in runs:
                    file[in_file].copy_(self._batch[in_batch], non_blocking=True)

    def copy_in(self, pool: Pool, sources: Sequence[int], targets: Sequence[int]) -> int:
        """Returns the bytes copied."""
        check_copy(pool.geometry, sources, self._geometry, targets)
        if pool.geometry != self.file_geometry(pool.geometry.blocks).shifted(pool.address):
            raise TransferError("prefill does not stage its KV, as this decode expects")
        with self._copying(pool) as file:
            for blocks, runs in self._batches(targets, sources):
                for in_batch, in_file in runs:
                    self._batch[in_batch].copy_(file[in_file], non_blocking=True)
                for page, part in zip(self._pages, self._parts, strict=True):
                    page.index_copy_(0, blocks, part[: len(blocks)])
        return len(targets) * self.block_bytes

    def _batches(
        self, cache_blocks: Sequence[int], file_blocks: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, list[tuple[slice, slice]]]]:
        """Each batch's blocks in the cache, and its runs of rows that are neighbours in the file too."""
        blocks, step = torch.tensor(cache_blocks, dtype=torch.int64, device=self._device), len(self._batch)
        for start in range(0, len(blocks), step):
            runs = merge_neighbours(list(enumerate(file_blocks[start : start + step])))
            rows = [(slice(row, row + count), slice(at, at + count)) for row, at, count in runs]
            yield blocks[start : start + step], rows

    @contextmanager
    def _copying(self, pool: Pool) -> Iterator[torch.Tensor]:
        """On a thread of the connector's. It gives the file's blocks, and ends when the copies have."""
        with self._lock, torch.inference_mode():
            if self._stream:
                torch.accelerator.set_stream(self._stream)
            yield self._blocks_of(pool)
            if self._stream:
                self._stream.synchronize()

    def _blocks_of(self, pool: Pool) -> torch.Tensor:
        """A file is pinned at first use, since pinning would break a graph that vLLM is capturing."""
        if pool not in self._files:
            size = pool.geometry.blocks * self.block_bytes
            if self._pinning.pin(pool.address, size):
                # Finalizers run newest first, so this comes before the pool is unmapped.
                weakref.finalize(pool, self._unpin, pool.address).atexit = False
            self._files[pool] = (
                bytes_at(pool.address, size).view(self._batch.dtype).view(pool.geometry.blocks, -1)
            )
        return self._files[pool]

    def _unpin(self, address: int) -> None:
        if self._stream:
            torch.accelerator.set_device_index(self._device)  # a new thread would wake device 0
        self._pinning.unpin(address)
