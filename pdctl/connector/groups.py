"""vLLM's KV cache groups. Each is some layers of one kind, and a request has a list of blocks for each.

All groups draw on one pool of blocks. Where a group has let go of old tokens, its list has the null block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

NULL_BLOCK = 0

Blocks = Sequence[Sequence[int]]  # by group


class Kind(Enum):
    """The values are vLLM's names: of a layer's spec, or from 0.35 on of its manager."""

    FULL = "FullAttention"  # latent attention too
    WINDOW = "SlidingWindow"
    CHUNK = "ChunkedLocalAttention"
    STATE = "Mamba"  # gated delta nets and short convolutions too


@dataclass(frozen=True)
class Group:
    block_size: int
    kind: Kind = Kind.FULL
    window: int = 0  # tokens
    contents: str = ""  # its layers, and how they lay a state out

    def holding(self, blocks: Sequence[int], start: int, end: int) -> list[int]:
        """Those of a request's blocks that have what is kept of its tokens from `start` to `end`."""
        span = blocks[start // self.block_size : -(-end // self.block_size)]
        return [block for block in span if self.kind is Kind.FULL or block != NULL_BLOCK]

    def first_needed(self, computed_blocks: int) -> int:
        """The position of the first block that the token after these attends to."""
        if self.kind is not Kind.WINDOW:
            return 0
        return max(0, computed_blocks * self.block_size - self.window + 1) // self.block_size


def is_plain(groups: Sequence[Group]) -> bool:
    """Whether the KV of any start of a prompt is simply the start of one list of blocks."""
    return [group.kind for group in groups] == [Kind.FULL]


def read_groups(kv_cache_config: Any) -> list[Group]:
    groups = [_read_group(group) for group in kv_cache_config.kv_cache_groups]
    if not groups:
        raise NotImplementedError("This model keeps no KV cache, so it can't be split. Run it as `unified`.")
    return groups


def _read_group(group: Any) -> Group:
    if manager := getattr(group, "manager_config", None):  # vLLM 0.35
        spec, sized = next(iter(group.kv_cache_specs.values())), group
        policy, settings = manager.manager_cls, manager.params
    else:
        # A worker's group may wrap a spec for each layer, all of one kind.
        specs = getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec})
        spec = sized = settings = next(iter(specs.values()))
        policy = type(spec)
    names = {base.__name__.removesuffix("Spec").removesuffix("Manager") for base in policy.__mro__}
    kind = next((kind for kind in Kind if kind.value in names), None)
    # Sparse attention has groups that vLLM rebuilds, or keeps outside the pool.
    if not (kind and getattr(sized, "prefix_cacheable", True)) or getattr(group, "host_resident", False):
        raise NotImplementedError(
            f"The tmpfs connector can't serve the cache of {group.layer_names[0]} ({policy.__name__}). "
            "Run this model as `unified`."
        )
    window = settings.sliding_window if kind is Kind.WINDOW else 0
    state = (spec.shapes, spec.dtypes) if kind is Kind.STATE else ()
    return Group(sized.block_size, kind, window, repr((sorted(group.layer_names), state)))
