"""Where blocks lie in memory, and the copies that move them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .folder import TransferError


class Layer(NamedTuple):
    start: int  # of block 0: an address, or an offset in a pool file
    stride: int  # from one block to the next
    size: int  # of one block


class Copy(NamedTuple):
    target: int
    source: int
    size: int


@dataclass(frozen=True)
class Geometry:
    blocks: int
    layers: tuple[Layer, ...]

    @property
    def end(self) -> int:
        return max(start + (self.blocks - 1) * stride + size for start, stride, size in self.layers)

    def shifted(self, by: int) -> "Geometry":
        return Geometry(self.blocks, tuple(layer._replace(start=layer.start + by) for layer in self.layers))

    def check(self, blocks: Sequence[int]) -> None:
        if not all(type(block) is int and 0 <= block < self.blocks for block in blocks):
            raise TransferError("a block lies outside the pool")


def check_copy(
    source: Geometry, source_blocks: Sequence[int], target: Geometry, target_blocks: Sequence[int]
) -> None:
    """Refuses a copy that would leave either pool."""
    source.check(source_blocks)
    target.check(target_blocks)
    if len(source_blocks) != len(target_blocks):
        raise TransferError("the lease holds too few blocks")
    if [layer.size for layer in source.layers] != [layer.size for layer in target.layers]:
        raise TransferError("the pool has another layout")


def plan_copies(
    source: Geometry, source_blocks: Sequence[int], target: Geometry, target_blocks: Sequence[int]
) -> list[Copy]:
    """The fewest copies that move the blocks."""
    check_copy(source, source_blocks, target, target_blocks)
    pairs = sorted(zip(source_blocks, target_blocks, strict=True))
    singles = [(first, into, 1) for first, into in pairs]
    runs = merge_neighbours(pairs)
    copies = []
    for origin, goal in zip(source.layers, target.layers, strict=True):
        dense = origin.stride == origin.size == goal.stride
        copies += [
            Copy(goal.start + into * goal.stride, origin.start + first * origin.stride, count * origin.size)
            for first, into, count in (runs if dense else singles)
        ]
    return copies


def merge_neighbours(pairs: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """(source, target, count) for each run of blocks that are neighbours on both sides."""
    runs: list[tuple[int, int, int]] = []
    for source, target in pairs:
        if runs and (source, target) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1] = (*runs[-1][:2], runs[-1][2] + 1)
        else:
            runs.append((source, target, 1))
    return runs
