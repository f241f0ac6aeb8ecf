"""What an engine probably has in its prefix cache. A wrong guess costs time, and never a wrong answer."""

from bisect import bisect_left
from itertools import islice, repeat
from math import ceil
from typing import Any, NamedTuple

from pdctl.proxy.request.prompt import CHUNK_BYTES, CHUNK_TOKENS, Prompt

# For an engine that does not say.
DEFAULT_BLOCK_TOKENS = 16
DEFAULT_CAPACITY = 131_072
MAX_SLOTS = 32_768  # about 3 MiB
MAX_TURNS = 32  # that end after the same chunk, as first turns do after a system prompt


class Turn(NamedTuple):
    """An answered prompt, which the conversation's next one starts with."""

    tail: bytes  # what follows its last whole chunk
    messages: int
    prompt_tokens: int
    answer_tokens: int


class PrefixCache:
    """Evicts as vLLM does: what was used longest ago, and a prompt's end before its start."""

    def __init__(self) -> None:
        self.block_tokens = DEFAULT_BLOCK_TOKENS
        self.capacity = 0  # in tokens, if the engine has said
        self._limit = DEFAULT_CAPACITY // CHUNK_TOKENS
        # The oldest first. A chunk's slot has the keys of the turns that end after it. A turn has a slot
        # of its own, and empty ones for its answer.
        self._slots: dict[int, Any] = {}

    def resize(self, block_tokens: int, capacity: int, *, is_enabled: bool) -> None:
        self.block_tokens, self.capacity = block_tokens, capacity
        self._limit = min(capacity // CHUNK_TOKENS, MAX_SLOTS) if is_enabled else 0
        if len(self._slots) > self._limit:
            self._evict()

    def clear(self) -> None:
        self._slots.clear()

    def look_up(self, prompt: Prompt) -> tuple[int, bool]:
        """The tokens that are not cached, and whether the prompt continues a conversation held here."""
        depth, key = self._match(prompt)
        held, total = depth * CHUNK_TOKENS, prompt.tokens
        if key:
            held, total = _continue(self._slots[key], prompt, depth)
        elif not depth:
            return total, False
        cached = min(held, total - 1) // self.block_tokens * self.block_tokens
        return total - cached, bool(key and cached)

    def add(self, prompt: Prompt) -> None:
        slots, keys = self._slots, prompt.keys[::-1]
        slots.update(zip(keys, map(slots.pop, keys, repeat(())), strict=False))
        if len(slots) > self._limit:
            self._evict()

    def add_turn(self, prompt: Prompt, prompt_tokens: int, answer_tokens: int) -> None:
        slots, keys = self._slots, prompt.keys
        if earlier := self._match(prompt)[1]:  # its answer is now part of the prompt
            for slot in range(earlier, earlier + 1 + slots[earlier].answer_tokens // CHUNK_TOKENS):
                slots.pop(slot, None)
        tail = prompt.data[(len(keys) - 1) * CHUNK_BYTES :]
        if len(tail) < CHUNK_BYTES:  # else it is too long to follow
            key = keys[-1] + hash(tail) + 1
            if answer_tokens >= CHUNK_TOKENS:
                filled = min(answer_tokens // CHUNK_TOKENS, MAX_SLOTS)
                slots.update(dict.fromkeys(range(key + 1, key + 1 + filled)))
            slots.pop(key, None)
            slots[key] = Turn(tail, len(prompt.messages), prompt_tokens, answer_tokens)
            slots[keys[-1]] = (key, *slots.get(keys[-1], ())[: MAX_TURNS - 1])
        self.add(prompt)

    def _match(self, prompt: Prompt) -> tuple[int, int]:
        """How many of its chunks are held, and the key of a turn that it continues, or 0."""
        slots, keys, depth = self._slots, prompt.keys, 0
        if len(keys) > 1 and keys[1] in slots:
            depth = bisect_left(keys, True, 2, key=lambda key: key not in slots) - 1
        for key in slots.get(keys[depth], ()):
            turn, start = slots.get(key), depth * CHUNK_BYTES
            if turn and prompt.data.startswith(turn.tail, start, -1):
                return depth, key
        return depth, 0

    def _evict(self) -> None:
        """Some more than needed, since finding a dict's oldest key gets slow after deletions."""
        slots = self._slots
        for key in list(islice(slots, len(slots) - self._limit * 15 // 16)):
            del slots[key]


def _continue(turn: Turn, prompt: Prompt, depth: int) -> tuple[int, int]:
    """The tokens held and the prompt's in all, at the bytes a token that the earlier turn had."""
    size = depth * CHUNK_BYTES + len(turn.tail)
    density = min(max(turn.prompt_tokens / max(size, 1), 1 / 8), 1)
    added = ceil((len(prompt.data) - size) * density)
    if prompt.messages:
        echoed = int(prompt.answer_bytes(turn.messages) * density)
    else:
        echoed = min(added, turn.answer_tokens)
    # An answer of another size was edited, or has lost its reasoning, and so misses the cache.
    if not turn.answer_tokens / 2 <= echoed <= 2 * turn.answer_tokens + 32:
        return turn.prompt_tokens, turn.prompt_tokens + added
    held = turn.prompt_tokens + turn.answer_tokens
    return held - 1, held + max(added - echoed, 0)  # an answer's last token has no KV
