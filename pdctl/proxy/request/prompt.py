"""A prompt in a form whose start stays the same when a turn is appended, and hashes of its prefixes."""

import re
from array import array
from bisect import bisect_left
from contextlib import suppress
from itertools import accumulate, takewhile
from struct import Struct
from typing import Any
from zlib import crc32

import orjson

BYTES_PER_TOKEN = 4
CHUNK_TOKENS = 64
CHUNK_BYTES = CHUNK_TOKENS * BYTES_PER_TOKEN
MAX_CHUNKS = 16_384
MEDIA_BYTES = 2048  # what an inline image or sound counts as, whatever its size

_chunks = Struct(f"{CHUNK_BYTES}s").iter_unpack
_PREAMBLE = ("chat_template", "chat_template_kwargs", "tools", "documents", "system", "instructions")
_MEDIA = re.compile(rb'(?:;base64,|"data":")[A-Za-z0-9+/=]{%d,}' % MEDIA_BYTES)
_BILLING = "x-anthropic-billing-header"  # starts a system block of Claude Code's that varies
_ANSWER_ITEMS = ("reasoning", "function_call")  # of /v1/responses, which have no role


class Prompt:
    __slots__ = ("_keys", "data", "head", "messages", "model", "salt", "scope", "tokens")

    def __init__(self, document: dict[str, Any], content: object, *, is_chat: bool) -> None:
        """`content` is the document's text, token ids or messages."""
        self.messages: list[Any] = []
        if is_chat:
            self.messages = content if type(content) is list else [{"role": "user", "content": content}]
            data = _chat_bytes(document, self.messages)
        else:
            data = content.encode() if type(content) is str else _id_bytes(content)
        self.data = data
        self.tokens = len(data) // BYTES_PER_TOKEN + (type(content) is not list)
        # Models, adapters and salts share no cache.
        self.model, self.salt = document.get("model"), document.get("cache_salt", "")
        self.scope = hash(f"{self.model} {self.salt}")
        self.head = self.scope + hash((data[:CHUNK_BYTES],))  # keys[1], which is all that most lookups need
        self._keys: list[int] = []

    @property
    def keys(self) -> list[int]:
        if not self._keys:
            self._keys = prefix_keys(self.scope, self.data)
        return self._keys

    def answer_bytes(self, position: int) -> int:
        """The size of the assistant's messages that start at this position."""
        answer = list(takewhile(_is_answer, self.messages[position:]))
        return len(orjson.dumps(answer)) - 1 if answer else 0


class PromptOverlap:
    """Prompts that are under way together, so that a start which they share is counted once."""

    def __init__(self) -> None:
        self._latest: dict[int, Prompt] = {}  # by head

    def shared_tokens(self, prompt: Prompt) -> int:
        other = self._latest.get(prompt.head, prompt)
        if other is prompt:
            return 0
        ours, theirs = prompt.keys, other.keys
        depths = range(1, min(len(ours), len(theirs)))
        return bisect_left(depths, True, key=lambda depth: ours[depth] != theirs[depth]) * CHUNK_TOKENS

    def add(self, prompt: Prompt) -> None:
        self._latest[prompt.head] = prompt

    def remove(self, prompt: Prompt) -> None:
        if self._latest.get(prompt.head) is prompt:
            del self._latest[prompt.head]


def as_rendered(document: dict[str, Any]) -> dict[str, Any]:
    """A /v1/messages request without what vLLM leaves out of the prompt.

    Clients mark their last message for Anthropic's cache, and send it as plain text in the next turn.
    """
    seen = dict(document)
    if type(tools := seen.get("tools")) is list:
        seen["tools"] = list(map(_unmarked, tools))
    if type(system := seen.pop("system", None)) is list:
        system = _content(system, is_system=True)
    if system:
        seen["system"] = system
    if type(messages := seen.get("messages")) is list:
        seen["messages"] = [each for each in map(_message, messages) if each]
    return seen


def _message(message: object) -> object:
    if type(message) is not dict:
        return message
    role, content = message.get("role"), message.get("content")
    if role == "system" and type(content) is str:
        content = [{"type": "text", "text": content}]
    if type(content) is list:
        content = _content(content, is_system=role == "system")
    return {"role": role, "content": content} if content else None


def _content(blocks: list[Any], *, is_system: bool) -> object:
    texts = [block.get("text") if type(block) is dict else None for block in blocks]
    if is_system:
        return "".join(text for text in texts if type(text) is str and not text.startswith(_BILLING))
    return texts[0] if len(texts) == 1 and texts[0] else list(map(_unmarked, blocks))


def _unmarked(item: object) -> object:
    if type(item) is dict and "cache_control" in item:
        return {name: value for name, value in item.items() if name != "cache_control"}
    return item


def prefix_keys(scope: int, data: bytes) -> list[int]:
    """Item n stands for the first n chunks. Running sums chain the hashes without a loop in Python."""
    whole = min(len(data) // CHUNK_BYTES, MAX_CHUNKS) * CHUNK_BYTES
    return list(accumulate(map(hash, _chunks(data[:whole])), initial=scope))


def _chat_bytes(document: dict[str, Any], messages: list[Any]) -> bytes:
    preamble = [document[name] for name in _PREAMBLE if name in document]
    data = orjson.dumps(preamble) + orjson.dumps(messages)[:-1]  # the list stays open for the next turn
    if b"base64" in data or b"input_audio" in data:
        return _MEDIA.sub(lambda media: (b"%d" % crc32(media[0])).ljust(MEDIA_BYTES), data)
    return data


def _id_bytes(ids: Any) -> bytes:
    with suppress(TypeError, OverflowError):  # the engine will say what is wrong with them
        return array("I", ids).tobytes()
    return b""


def _is_answer(message: object) -> bool:
    return type(message) is dict and (
        message.get("role") == "assistant" or message.get("type") in _ANSWER_ITEMS
    )
