"""What an answer's usage says of the prompt, the prefix cache and the answer.

The cache's figures are true only in the reply of the engine that computed the client's prompt. Decode wrote
nothing to a cache, and a continuation has another prompt.
"""

import re
from contextlib import suppress
from typing import Any

import orjson

from pdctl.proxy.request.body import Document, load_exactly

# On /v1/messages, `input_tokens` leaves out the other two.
_MESSAGES_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_TALLY = re.compile(rb"(\d{1,9}) (\d{1,9}) (\d{1,9}) (\d{1,9}) (\d{1,9})")
_USAGE = re.compile(rb'"usage": ?(\{[^{}]*(?:\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}[^{}]*)*\})')  # three levels deep


def counts_of(usage: Any) -> tuple[int, int, int]:
    """The prompt's tokens, the cached ones among them, and the answer's, in any API's form; 0 if unsaid."""
    try:
        if "input_tokens" in usage:
            prompt = sum(usage.get(name) or 0 for name in _MESSAGES_COUNTS)
            answer, details = usage.get("output_tokens") or 0, usage.get("input_tokens_details")
        else:
            prompt = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
            answer, details = usage.get("completion_tokens") or 0, usage.get("prompt_tokens_details")
        cached = (details.get("cached_tokens") if details else usage.get("cache_read_input_tokens")) or 0
        is_sane = 0 <= prompt | cached | answer < 2**32  # only integers have `|`
    except (AttributeError, TypeError):
        return 0, 0, 0
    return (prompt, cached, answer) if is_sane else (0, 0, 0)


def usage_in(answer: bytes) -> object:
    """Of a whole answer, without parsing the rest. What a client wrote in an answer comes before it."""
    found = _USAGE.match(answer, answer.rfind(b'"usage":'))
    try:
        return found and orjson.loads(found[1])
    except orjson.JSONDecodeError:
        return None


def read_tally(text: bytes) -> list[int]:
    """The figures of `connector.tally.Tally`, or zeros."""
    return list(map(int, found.groups())) if (found := _TALLY.search(text)) else [0] * 5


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
    """True if it had others. Prefill's reply has nulls where a stream has no field."""
    own = cache_figures(reply)
    if not (own and figures) or own == figures:
        return False
    for name, value in figures.items():
        if type(value) is dict and type(shown := own.get(name)) is dict:
            value = {field: each for field, each in value.items() if each is not None or field in shown}
        reply["usage"][name] = value
    return True


def with_figures(answer: bytes, figures: Document) -> bytes:
    with suppress(ValueError, AttributeError):
        if replace_figures(document := load_exactly(answer), figures):
            return orjson.dumps(document)
    return answer
