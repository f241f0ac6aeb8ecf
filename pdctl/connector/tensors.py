"""vLLM's KV tensors, seen as blocks of bytes."""

import ctypes
import mmap
from collections.abc import Sequence
from pathlib import Path

import torch

from . import memory
from .blocks import Geometry, Layer
from .pool import OwnPool


def geometry_of(layers: Sequence[torch.Tensor], blocks: int) -> Geometry:
    """A block's inner layout is the attention kernel's own, so it must be one dense range of bytes."""
    for layer in layers:
        if layer.device.type != "cpu" or layer.shape[0] != blocks or not _is_dense(layer[0]):
            raise NotImplementedError(
                f"The tmpfs connector can't serve a KV cache of shape {tuple(layer.shape)} on "
                f"{layer.device.type}. Set transfer.connector to nixl."
            )
    sizes = [(layer.stride(0) * layer.itemsize, layer[0].numel() * layer.itemsize) for layer in layers]
    return Geometry(
        blocks, tuple(Layer(layer.data_ptr(), *size) for layer, size in zip(layers, sizes, strict=True))
    )


def move_to_pool(layers: Sequence[torch.Tensor], blocks: int, folder: Path, suffix: str) -> OwnPool:
    """Point the still empty tensors at a new pool file, in place."""
    storages = {layer.untyped_storage().data_ptr(): layer.untyped_storage() for layer in layers}
    offsets, size = {}, 0
    for address, storage in storages.items():
        offsets[address] = size
        size += storage.nbytes() + -storage.nbytes() % mmap.PAGESIZE
    starts = [
        offsets[layer.untyped_storage().data_ptr()] + layer.storage_offset() * layer.itemsize
        for layer in layers
    ]
    placed = zip(geometry_of(layers, blocks).layers, starts, strict=True)
    geometry = Geometry(blocks, tuple(at._replace(start=start) for at, start in placed))
    pool = OwnPool(folder, geometry, size, suffix)

    shared = torch.frombuffer((ctypes.c_char * size).from_address(pool.address), dtype=torch.uint8)
    with torch.inference_mode():
        for layer, start in zip(layers, starts, strict=True):
            layer.set_(shared.untyped_storage(), start // layer.itemsize, layer.shape, layer.stride())
    # Give the old pages back before the file takes its own: an allocator such as tcmalloc would keep them.
    for address, storage in storages.items():
        memory.advise(address, storage.nbytes(), mmap.MADV_DONTNEED)
    pool.publish()
    return pool


def _is_dense(block: torch.Tensor) -> bool:
    span = 1 + sum((length - 1) * step for length, step in zip(block.shape, block.stride(), strict=True))
    return bool(span == block.numel())
