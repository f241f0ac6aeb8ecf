"""How vLLM lays a KV cache out, and so how many tokens a given size holds.

vLLM puts layers of one kind into groups of equal size. All groups draw on one pool of blocks, and a request
takes blocks in each group: for all its tokens, for a window of them, or for its state.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_NULL_BLOCKS = 1  # vLLM keeps it for itself
_NEARLY_EQUAL = 1.5  # vLLM pads the smaller kind of layer to the larger, if they differ by less


@dataclass(frozen=True)
class Pages:
    """The attention layers of one kind, on one rank."""

    layers: int
    token_bytes: int
    window: int | None = None


@dataclass(frozen=True)
class States:
    layers: int
    state_bytes: int
    per_request: int  # more than one where vLLM saves earlier ones, or those of draft tokens


@dataclass(frozen=True)
class _Groups:
    count: int
    block_size: int
    window: int | None


@dataclass(frozen=True)
class CacheLayout:
    block_size: int  # tokens; vLLM raises it until a block has room for a state
    block_bytes: int
    step_tokens: int  # a window keeps this many more while a prompt is computed
    attention: tuple[_Groups, ...]
    state_blocks: int  # of one request

    @property
    def is_plain(self) -> bool:
        """Whether a request's needs are simply its tokens."""
        return not self.state_blocks and all(groups.window is None for groups in self.attention)

    def blocks_for(self, tokens: int, *, at_rest: bool = False) -> int:
        """The most that one request takes, or with `at_rest` what it holds once its prompt is done."""
        blocks = self.state_blocks
        for groups in self.attention:
            if groups.window is None:
                blocks += groups.count * math.ceil(tokens / groups.block_size)
            else:  # it may start inside a block
                kept = min(tokens, groups.window - 1 + (1 if at_rest else self.step_tokens))
                blocks += groups.count * (math.ceil(kept / groups.block_size) + 1)
        return blocks

    def bytes_for(self, tokens: int, requests: int = 1, *, at_rest: bool = False) -> int:
        return (requests * self.blocks_for(tokens, at_rest=at_rest) + _NULL_BLOCKS) * self.block_bytes

    def longest_in(self, kv_bytes: int, limit: int, *, at_rest: bool = False) -> int:
        """The longest request that fits, up to `limit`."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, kv_bytes, key=lambda tokens: self.bytes_for(tokens, at_rest=at_rest))

    def requests_in(self, kv_bytes: int, context: int) -> float:
        """Of full length. vLLM logs it as its maximum concurrency."""
        return kv_bytes // self.block_bytes / self.blocks_for(context)

    def tokens_in(self, kv_bytes: int, context: int) -> int:
        """The figure that vLLM logs as its KV cache size."""
        return int(self.requests_in(kv_bytes, context) * context)


def lay_out(pages: Sequence[Pages], states: States | None, block_size: int, step_tokens: int) -> CacheLayout:
    if states and pages:
        block_size *= max(1, math.ceil(states.state_bytes / (block_size * pages[0].token_bytes)))
    if not states and len({each.window for each in pages}) <= 1:
        block_bytes = block_size * sum(each.layers * each.token_bytes for each in pages)
        one = tuple(_Groups(1, block_size, each.window) for each in pages[:1])
        return CacheLayout(block_size, block_bytes, step_tokens, one, 0)
    kinds: Counter[tuple[int, int | None]] = Counter()
    for each in pages:
        kinds[each.token_bytes, each.window] += each.layers
    counts = [*kinds.values(), *([states.layers] if states else [])]
    size = max(counts) if max(counts) < _NEARLY_EQUAL * min(counts) else min(counts)
    page = max([states.state_bytes if states else 0, *(block_size * each.token_bytes for each in pages)])
    groups = []
    for (token_bytes, window), layers in kinds.items():
        # A smaller page takes more tokens where that fills it exactly, and is padded otherwise.
        times, rest = divmod(page, block_size * token_bytes)
        groups.append(_Groups(math.ceil(layers / size), block_size * (1 if rest else times), window))
    state_blocks = math.ceil(states.layers / size) * states.per_request if states else 0
    return CacheLayout(block_size, size * page, step_tokens, tuple(groups), state_blocks)
