"""vLLM's KV tensors, seen as blocks of bytes."""

import ctypes
import mmap
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import memory
from .blocks import Geometry, Layer
from .pool import OwnPool


def pages_of(layers: Sequence[torch.Tensor], blocks: int) -> list[torch.Tensor]:
    """Views of the whole cache, each with a row of bytes for every block.

    Layers of different groups lie over the same memory, since a block serves one group at a time. So that
    memory is listed once, and a copy need not know which group a block is in.
    """
    pages: dict[int, torch.Tensor] = {}
    for page in (_as_bytes(layer, blocks) for layer in layers):
        if page.shape[1] > pages.setdefault(page.data_ptr(), page).shape[1]:
            pages[page.data_ptr()] = page
    return list(pages.values())


def geometry_of(pages: Sequence[torch.Tensor]) -> Geometry:
    layers = (Layer(page.data_ptr(), page.stride(0), page.shape[1]) for page in pages)
    return Geometry(len(pages[0]), tuple(layers))


def leave_untouched(sizes: Collection[int]) -> Callable[[], None]:
    """vLLM would fill a cache that `move_to_pool` then throws away, which is a third of a start.

    Until the returned function is called, zeroed bytes of these sizes are a mapping with no pages yet.
    """
    zeros = torch.zeros

    def untouched(*size: Any, **options: Any) -> torch.Tensor:
        is_bytes = options.get("dtype") is torch.int8 and str(options.get("device")) == "cpu"
        if is_bytes and len(size) == 1 and isinstance(size[0], int) and size[0] in sizes:
            return torch.frombuffer(mmap.mmap(-1, size[0], mmap.MAP_PRIVATE), dtype=torch.int8)
        return zeros(*size, **options)

    torch.zeros = untouched
    return partial(setattr, torch, "zeros", zeros)


def move_to_pool(pages: Sequence[torch.Tensor], folder: Path, suffix: str, fingerprint: str) -> OwnPool:
    """Put a new pool file under the still empty cache."""
    storages = {page.untyped_storage().data_ptr(): page.untyped_storage() for page in pages}
    offsets, size = {}, 0
    for address, storage in storages.items():
        offsets[address] = size
        size += storage.nbytes() + -storage.nbytes() % mmap.PAGESIZE
    starts = [offsets[page.untyped_storage().data_ptr()] + page.storage_offset() for page in pages]
    placed = zip(geometry_of(pages).layers, starts, strict=True)
    geometry = Geometry(len(pages[0]), tuple(at._replace(start=start) for at, start in placed))
    pool = OwnPool(folder, geometry, size, suffix)
    for address, storage in storages.items():
        # Give the old pages back before the file takes its own: tcmalloc would keep them.
        memory.advise(address, storage.nbytes(), mmap.MADV_DONTNEED)
        # This moves every view, where Tensor.set_ would miss those that latent and state layers have cut.
        storage._swap_data_ptr_(bytes_at(pool.address + offsets[address], storage.nbytes()).untyped_storage())
    pool.publish(fingerprint)
    return pool


def bytes_at(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _as_bytes(layer: torch.Tensor, blocks: int) -> torch.Tensor:
    """A block's inner layout is the kernel's own, so it must be one dense range of bytes."""
    # A kernel may split each block into smaller ones.
    whole = layer.unflatten(0, (blocks, -1)) if len(layer) % blocks == 0 else None
    if whole is None or not _is_dense(whole[0]):
        raise NotImplementedError(
            f"The tmpfs connector can't serve a KV cache of shape {tuple(layer.shape)} and strides "
            f"{layer.stride()}. Set transfer.connector to nixl."
        )
    size, stride = (count * layer.itemsize for count in (whole[0].numel(), whole.stride(0)))
    page = torch.empty(0, dtype=torch.uint8, device=layer.device)
    return page.set_(
        layer.untyped_storage(), layer.storage_offset() * layer.itemsize, (blocks, size), (stride, 1)
    )


def _is_dense(block: torch.Tensor) -> bool:
    span = 1 + sum((length - 1) * step for length, step in zip(block.shape, block.stride(), strict=True))
    return bool(span == block.numel())
