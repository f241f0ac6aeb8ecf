"""Small requests that the proxy makes of an engine on its own account."""

import asyncio
import re
from contextlib import suppress
from time import monotonic

import orjson

from pdctl.proxy.request.routes import COMPLETIONS
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError

_PROGRESS = re.compile(rb"^vllm:(?:generation_tokens_total|iteration_tokens_total_count)\b.*", re.MULTILINE)


async def passes_trial(engine: Upstream, timeout: float) -> bool:
    """Whether it computes a token. Its /health stays 200 with a frozen worker."""
    body = orjson.dumps({"prompt": "Hello", "max_tokens": 1})
    try:
        return (await engine.pool.request(COMPLETIONS.line, engine.trial_headers, body, timeout)).status < 500
    except (UpstreamError, HttpError):
        return False


async def is_generating(engine: Upstream, timeout: float) -> bool:
    """Whether its token counters move. An unstreamed answer is silent until it is whole, however long."""
    deadline = monotonic() + timeout
    with suppress(UpstreamError, HttpError):
        before = await _read_progress(engine, timeout)
        while before and monotonic() < deadline:
            await asyncio.sleep(min(1, timeout / 2))
            if await _read_progress(engine, timeout) != before:
                return True
    return False


async def _read_progress(engine: Upstream, timeout: float) -> list[bytes]:
    return _PROGRESS.findall((await engine.pool.request(b"GET /metrics", b"", b"", timeout)).body)
