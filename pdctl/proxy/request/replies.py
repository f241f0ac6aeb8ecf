"""Judging an engine's whole reply, and taking out what a client must not see."""

import re
from contextlib import suppress

import orjson

from pdctl.proxy.request.body import TRANSFER_FIELDS, Document, load_exactly
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.client import HttpReply
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

# When its core dies, vLLM's server lives on for a moment, and fails each request with these words.
ENGINE_DEAD = b"EngineCore encountered an issue"
# vLLM's validation errors quote the request, and its length error quotes the limit on tokens.
_TRANSFER_TRACES = (
    b"kv_transfer_params",
    b"do_remote_",
    b"remote_host",
    b" validation error",
    b"output token",
)
_ABORTED, _FAILED = "it aborted the request", "it reported an error with status 200"
_OPENING_BRACE, _CLOSING_BRACE = b"{}"
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(?=\[\d)')  # never in a text, whose quotes are escaped


def check_status(reply: HttpReply) -> None:
    """A 4xx is an answer. A redirect is not, since it would show the engine's address."""
    if not (reply.status == 200 or 400 <= reply.status < 500):
        status = reply.status if 500 <= reply.status < 600 else 502
        if ENGINE_DEAD in reply.body:
            raise UpstreamError(UpstreamFault.LOST, "its core died", status)
        raise UpstreamError(UpstreamFault.ERROR, f"it answered with status {reply.status}", status)


def read_object(reply: HttpReply) -> Document:
    try:
        document = orjson.loads(reply.body)
    except orjson.JSONDecodeError:
        document = None
    if type(document) is not dict:
        raise UpstreamError(UpstreamFault.ERROR, "its answer is not a JSON object")
    return document


def quotes_transfer(reply: HttpReply) -> bool:
    """Whether a rejection speaks of what the proxy changed in the request."""
    return any(trace in reply.body for trace in _TRANSFER_TRACES)


def check_answer(reply: HttpReply) -> None:
    """A 200 may hold no answer: a gateway's page, nothing at all, or a generation that broke off."""
    body = reply.body
    is_object = body and body[0] == _OPENING_BRACE and body[-1] == _CLOSING_BRACE
    if is_object and body.find(b'"error"') < 0 and body.find(b'"abort"') < 0:  # `in` is slower
        return  # nearly every answer, which is spared the parsing
    if body and reply.content_type == b"application/octet-stream":  # embeddings as bytes
        return
    read_answer(reply)


def read_answer(reply: HttpReply) -> Document:
    document = read_object(reply)
    choices = document.get("choices")
    for choice in choices if type(choices) is list else ():
        if type(choice) is dict and (reason := choice.get("finish_reason")) in ("abort", "error"):
            raise UpstreamError(UpstreamFault.ERROR, _ABORTED if reason == "abort" else _FAILED)
    if document.get("error") and "id" not in document:
        raise UpstreamError(UpstreamFault.ERROR, _FAILED)
    return document


def cut_prompt_ids(data: bytes) -> tuple[bytes, bytes]:
    """The JSON with null for its prompt's token ids, and their list, which is empty if it isn't all there.

    The proxy only hands them on, and parsing them would cost as much as all the rest of a request.
    This is for completions and chats alone: other routes' answers repeat objects that the client wrote.
    """
    if not (found := _PROMPT_IDS.search(data)) or not (end := data.find(b"]", found.end()) + 1):
        return data, b""
    return data[: found.end()] + b"null" + data[end:], data[found.end() : end]


def read_prefilled(reply: HttpReply, *, keeps_ids: bool) -> Document:
    reply.body, ids = cut_prompt_ids(reply.body) if keeps_ids else (reply.body, b"")
    document = read_answer(reply)
    document["prompt_token_ids"] = orjson.Fragment(ids) if ids else None
    return document


def clean_answer(body: bytes) -> bytes:
    if body.count(b'_transfer_params"') != body.count(b'_transfer_params":null'):
        with suppress(ValueError, AttributeError):
            if hide_transfer_fields(document := load_exactly(body)):
                return orjson.dumps(document)
    return body


def clean_rejection(reply: HttpReply, engine: Upstream) -> bytes:
    address = engine.pool.authority
    return reply.body.replace(address, b"engine") if b":" in address or b"." in address else reply.body


def error_of(status: int, body: bytes) -> HttpError:
    """An engine's whole reply, for a client that can only be sent events by now."""
    if status == 200:
        return HttpError(502, "The engine did not stream its answer.")
    try:
        return HttpError(status, str(orjson.loads(body)["error"]["message"]))
    except (ValueError, TypeError, LookupError):
        return HttpError(status, body.decode(errors="replace"))


def hide_transfer_fields(document: Document) -> bool:
    """They hold engines' addresses. True if there were any."""
    had_any = False
    for name in TRANSFER_FIELDS:
        if document.get(name):
            document[name], had_any = None, True
    return had_any
