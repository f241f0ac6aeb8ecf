"""Judging an engine's whole reply, and taking out what a client must not see."""

import orjson

from pdctl.proxy.request.body import TRANSFER_FIELDS, Document
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.client import HttpReply
from pdctl.proxy.wire.errors import UpstreamError, UpstreamFault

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


def check_status(reply: HttpReply) -> None:
    """A 4xx is an answer. A redirect is not, since it would show the engine's address."""
    if not (200 <= reply.status < 300 or 400 <= reply.status < 500):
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


def clean_answer(reply: HttpReply) -> bytes:
    body = reply.body
    if b'"finish_reason":"abort"' in body:
        raise UpstreamError(UpstreamFault.ERROR, "it aborted the request")
    if body.count(b'_transfer_params"') != body.count(b'_transfer_params":null'):
        document = read_object(reply)
        if hide_transfer_fields(document):
            return orjson.dumps(document)
    return body


def clean_rejection(reply: HttpReply, engine: Upstream) -> bytes:
    address = engine.pool.authority
    return reply.body.replace(address, b"engine") if b":" in address or b"." in address else reply.body


def hide_transfer_fields(document: Document) -> bool:
    """They hold engines' addresses. True if there were any."""
    present = [name for name in TRANSFER_FIELDS if document.get(name)]
    document.update(dict.fromkeys(present))
    return bool(present)
