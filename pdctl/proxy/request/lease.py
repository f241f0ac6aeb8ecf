"""The KV blocks that a prefill engine holds for one request, until decode has read them."""

import asyncio
import secrets
from contextlib import suppress

import orjson

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.body import Document
from pdctl.proxy.request.routes import COMPLETIONS
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError

RELEASE_SECONDS = 30
# For an abandoned request that decode already has: overtaken by the release, it would count as a failed load.
HEAD_START = 1.0


def give_back(
    context: ProxyContext, prefill: Upstream, handle: Document, headers: bytes, last_asked: Upstream
) -> None:
    """Frees blocks that decode has not read. With no decode engine, the lease has to run out.

    The handle is never tried again: a decode that failed may have read the blocks, and so freed them.
    """
    if decodes := context.upstreams.groups.of_engine(prefill).decodes:
        context.metrics.totals["releases"] += 1
        decode = min(decodes, key=lambda decode: decode is last_asked)
        context.spawn(_get_rejected(decode, handle, headers, HEAD_START if last_asked in decodes else 0))


async def _get_rejected(decode: Upstream, handle: Document, headers: bytes, delay: float) -> None:
    """No route frees blocks, but decode does so when it rejects a request that has their handle.

    vllm-ascend 0.23.0's Mooncake ignores this, and waits for the lease to end; its main branch acts on it.
    A real request would free the blocks, but might read ones that an earlier decode has freed and prefill
    has reused.
    """
    await asyncio.sleep(delay)
    doomed = {
        "model": f"pdctl-release-{secrets.token_hex(4)}",
        "prompt": "release",
        "max_tokens": 1,
        # A second ground for rejection, for engines that accept any model name.
        "stream": True,
        "use_beam_search": True,
        "kv_transfer_params": handle,
    }
    with suppress(UpstreamError, HttpError):
        await decode.pool.request(COMPLETIONS.line, headers, orjson.dumps(doomed), RELEASE_SECONDS)
