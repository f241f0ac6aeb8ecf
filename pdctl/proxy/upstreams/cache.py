"""What an engine probably has in its prefix cache. A wrong guess costs time, and never a wrong answer."""

from bisect import bisect_left
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

from pdctl.proxy.request.prompt import CHUNK_BYTES, CHUNK_TOKENS, Prompt, prefix_keys

# For an engine that does not say.
DEFAULT_BLOCK_TOKENS = 16
DEFAULT_CAPACITY = 131_072
MAX_SLOTS = 32_768  # 3 to 8 MiB
MAX_TURNS = 32  # that end after the same chunk, as first turns do after a system prompt


TokenCounts = tuple[int, int]  # of a prompt and of its answer


class Turn(NamedTuple):
    """An answered prompt, which the conversation's next one starts with."""

    tail: bytes  # what follows its last whole chunk
    messages: int
    prompt_tokens: int
    answer_tokens: int


@dataclass(slots=True)
class UnhashedPrompt:
    """A prompt that starts like no other is kept whole in its first chunk's slot, which costs far less."""

    data: bytes
    messages: int
    counts: TokenCounts | None
    size: int  # the further slots that it stands for


class PrefixCache:
    """Evicts as vLLM does: what was used longest ago, and a prompt's end before its start."""

    def __init__(self) -> None:
        self.block_tokens = DEFAULT_BLOCK_TOKENS
        self.capacity = 0  # in tokens, if the engine has said
        self._limit = DEFAULT_CAPACITY // CHUNK_TOKENS
        # The oldest first. A chunk's slot has the tails of the turns that end after it. A turn has a slot
        # of its own, and empty ones for its answer.
        self._slots: dict[int, Any] = {}
        self._unhashed = 0  # slots that unhashed prompts stand for, beyond their own

    def resize(self, block_tokens: int, capacity: int, *, is_enabled: bool) -> None:
        self.block_tokens, self.capacity = block_tokens, capacity
        self._limit = min(capacity // CHUNK_TOKENS, MAX_SLOTS) if is_enabled else 0
        self._evict()

    def clear(self) -> None:
        self._slots.clear()
        self._unhashed = 0

    def may_hold(self, prompt: Prompt) -> bool:
        return prompt.head in self._slots or bool(self._slots.get(prompt.scope))

    def look_up(self, prompt: Prompt) -> tuple[int, bool]:
        """The tokens that are not cached, and whether the prompt continues a conversation held here."""
        if prompt.head not in self._slots and not self._slots.get(prompt.scope):
            return prompt.tokens, False
        depth, key = self._match(prompt)
        held, total = depth * CHUNK_TOKENS, prompt.tokens
        if key:
            held, total = _continue(self._slots[key], prompt, depth)
        elif not depth:
            return total, False
        cached = min(held, total - 1) // self.block_tokens * self.block_tokens
        return total - cached, bool(key and cached)

    def add(self, prompt: Prompt, counts: TokenCounts | None = None) -> None:
        """With `counts`, the engine holds the prompt's answer too."""
        slots, data, head = self._slots, prompt.data, prompt.head
        found = slots.get(head)
        if type(found) is UnhashedPrompt and found.data is data:  # added at its first token
            self._unhashed -= slots.pop(head).size
            found = None
        if (found is not None or slots.get(prompt.scope)) and (earlier := self._match(prompt)[1]):
            # The last answer is now part of the prompt.
            for slot in range(earlier, earlier + 1 + slots[earlier].answer_tokens // CHUNK_TOKENS):
                slots.pop(slot, None)
        chunks = len(data) // CHUNK_BYTES
        size = chunks + counts[1] // CHUNK_TOKENS if counts else chunks
        if found is None and chunks and size < self._limit // 2:
            slots[head] = UnhashedPrompt(data, len(prompt.messages), counts, size)
            self._unhashed += size
        else:
            self._insert(prompt.keys, data, len(prompt.messages), counts)
        if len(slots) + self._unhashed > self._limit:
            self._evict()

    def _insert(self, keys: list[int], data: bytes, messages: int, counts: TokenCounts | None) -> None:
        slots = self._slots
        if counts and len(tail := data[(len(keys) - 1) * CHUNK_BYTES :]) < CHUNK_BYTES:  # else it is too long
            key = _turn_key(keys[-1], tail)
            if answer_slots := min(counts[1] // CHUNK_TOKENS, MAX_SLOTS):
                slots.update(dict.fromkeys(range(key + 1, key + 1 + answer_slots)))
            slots.pop(key, None)
            slots[key] = Turn(tail, messages, *counts)
            if tail not in (tails := slots.get(keys[-1], ())):
                slots[keys[-1]] = (tail, *tails[: MAX_TURNS - 1])
        for key in reversed(keys):
            slots[key] = slots.pop(key, ())

    def _match(self, prompt: Prompt) -> tuple[int, int]:
        """How many of its chunks are held, and the key of a turn that it continues, or 0."""
        slots, depth, deepest = self._slots, 0, prompt.scope
        if (found := slots.get(prompt.head)) is not None:
            if type(found) is UnhashedPrompt:  # which now needs its slots
                self._unhashed -= slots.pop(prompt.head).size
                self._insert(prefix_keys(prompt.scope, found.data), found.data, found.messages, found.counts)
            keys = prompt.keys
            depth = bisect_left(keys, True, 2, key=lambda key: key not in slots) - 1
            deepest = keys[depth]
        tails, start = slots.get(deepest, ()), depth * CHUNK_BYTES
        if prompt.data.startswith(tails, start, -1):  # one call rules out all that share a system prompt
            for tail in tails:
                if prompt.data.startswith(tail, start, -1) and slots.get(key := _turn_key(deepest, tail)):
                    return depth, key
        return depth, 0

    def _evict(self) -> None:
        """Some more than needed, since finding a dict's oldest key gets slow after deletions."""
        slots = self._slots
        excess = len(slots) + self._unhashed - self._limit * 15 // 16
        doomed: list[int] = []
        for key, value in slots.items():
            if excess <= 0:
                break
            doomed.append(key)
            excess -= 1
            if type(value) is UnhashedPrompt:
                excess -= value.size
                self._unhashed -= value.size
        for key in doomed:
            del slots[key]


def _turn_key(last_chunk: int, tail: bytes) -> int:
    return last_chunk + hash(tail) + 1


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
