"""What an answer's usage says of the prompt, the prefix cache and the answer.

The cache's figures are true only in the reply of the engine that computed the client's prompt. Decode wrote
nothing to a cache, and a continuation has another prompt.
"""

import json
import re
from contextlib import suppress

import orjson

from pdctl.proxy.request.body import Document, load_exactly

# On /v1/messages, `input_tokens` leaves out the other two.
_MESSAGES_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_TALLY = re.compile(rb"(\d{1,9}) (\d{1,9}) (\d{1,9}) (\d{1,9}) (\d{1,9})")
_read_value = json.JSONDecoder().raw_decode


def counts_of(usage: object) -> tuple[int, int, int]:
    """The prompt's tokens, the cached ones among them, and the answer's, in any API's form; 0 if unsaid."""
    if type(usage) is not dict:
        return 0, 0, 0
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = _count(details, "cached_tokens") if type(details) is dict else 0
    if "input_tokens" not in usage:
        prompt = _count(usage, "prompt_tokens" if "prompt_tokens" in usage else "total_tokens")
        return prompt, cached, _count(usage, "completion_tokens")
    fresh, read, written = (_count(usage, name) for name in _MESSAGES_COUNTS)
    return fresh + read + written, cached or read, _count(usage, "output_tokens")


def usage_in(answer: bytes) -> object:
    """Of a whole answer, without parsing the rest. What a client wrote in an answer comes before it."""
    _, found, rest = answer.rpartition(b'"usage":')
    try:
        return _read_value(rest.decode().lstrip())[0] if found else None
    except (ValueError, RecursionError):
        return None


def read_tally(text: bytes) -> list[int]:
    """The figures of `connector.tally.Tally`, or zeros."""
    return list(map(int, found.groups())) if (found := _TALLY.search(text)) else [0] * 5


def _count(holder: Document, name: str) -> int:
    count = holder.get(name)
    return count if type(count) is int and 0 < count < 2**32 else 0


def cache_figures(reply: Document) -> Document:
    """Empty if it has none."""
    usage = reply.get("usage")
    if type(usage) is not dict:
        return {}
    if details := usage.get("prompt_tokens_details"):
        return {"prompt_tokens_details": details}
    if details := usage.get("input_tokens_details"):
        return {"input_tokens_details": details}
    if "cache_read_input_tokens" in usage:
        return {name: usage[name] for name in _MESSAGES_COUNTS if name in usage}
    return {}


def replace_figures(reply: Document, figures: Document) -> bool:
    """True if it had others."""
    own = cache_figures(reply)
    if not (own and figures) or own == figures:
        return False
    reply["usage"].update(figures)
    return True


def with_figures(answer: bytes, figures: Document) -> bytes:
    with suppress(ValueError, AttributeError):
        if replace_figures(document := load_exactly(answer), figures):
            return orjson.dumps(document)
    return answer
