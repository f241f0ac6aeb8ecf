"""What an answer's usage says of the prompt and the prefix cache.

The cache's figures are true only in the reply of the engine that computed the client's prompt. Decode wrote
nothing to a cache, and a continuation has another prompt.
"""

from contextlib import suppress

import orjson

from pdctl.proxy.request.body import Document, load_exactly
from pdctl.proxy.request.record import RequestRecord

# On /v1/messages, `input_tokens` leaves out the other two.
_MESSAGES_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def prompt_tokens(reply: Document) -> int:
    """0 if it does not say. Other routes' `input_tokens` may leave out cached ones."""
    usage = reply.get("usage")
    return count if type(usage) is dict and type(count := usage.get("prompt_tokens")) is int else 0


def note_prompt(record: RequestRecord, prefilled: Document) -> None:
    record.prompt_tokens = prompt_tokens(prefilled)
    details = cache_figures(prefilled).get("prompt_tokens_details") or {}
    record.cached_tokens = details.get("cached_tokens") or 0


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
