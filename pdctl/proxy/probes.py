"""Small requests that the proxy makes of an engine on its own account."""

import asyncio
import re
import secrets
from contextlib import suppress
from time import monotonic

import orjson

from pdctl.proxy.fleet import Engine
from pdctl.proxy.job import Document
from pdctl.proxy.routes import COMPLETIONS
from pdctl.proxy.wire.errors import HttpError, UpstreamError

RELEASE_SECONDS = 30
_PROGRESS = re.compile(rb"^vllm:(?:generation_tokens_total|iteration_tokens_total_count)\b.*", re.MULTILINE)


async def passes_trial(engine: Engine, timeout: float) -> bool:
    """Whether it computes a token. Its /health stays 200 with a frozen worker."""
    body = orjson.dumps({"prompt": "Hello", "max_tokens": 1})
    try:
        return (await engine.pool.request(COMPLETIONS.line, b"", body, timeout)).status < 500
    except (UpstreamError, HttpError):
        return False


async def is_generating(engine: Engine, timeout: float) -> bool:
    """Whether its token counters move. An unstreamed answer is silent until it is whole, however long."""
    deadline = monotonic() + timeout
    with suppress(UpstreamError, HttpError):
        before = await _read_progress(engine, timeout)
        while before and monotonic() < deadline:
            await asyncio.sleep(min(1, timeout / 2))
            if await _read_progress(engine, timeout) != before:
                return True
    return False


async def release(decode: Engine, handle: Document, headers: bytes) -> None:
    """Frees prefill's blocks. No route does that, but decode does it when it rejects a handle's request."""
    doomed = {
        "model": f"pdctl-release-{secrets.token_hex(4)}",
        "prompt": "release",
        "max_tokens": 1,
        # A second ground for rejection, for engines that accept any model name.
        "stream": True,
        "use_beam_search": True,
        "kv_transfer_params": handle,
    }
    with suppress(UpstreamError, HttpError):  # the lease then runs out
        await decode.pool.request(COMPLETIONS.line, headers, orjson.dumps(doomed), RELEASE_SECONDS)


async def _read_progress(engine: Engine, timeout: float) -> list[bytes]:
    return _PROGRESS.findall((await engine.pool.request(b"GET /metrics", b"", b"", timeout)).body)
