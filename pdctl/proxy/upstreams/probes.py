"""Small requests that the proxy makes of an engine on its own account."""

import orjson

from pdctl.proxy.request.routes import COMPLETIONS
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError


async def passes_trial(engine: Upstream, timeout: float) -> bool:
    """Whether it computes a token. Its /health stays 200 with a frozen worker."""
    body = orjson.dumps({"prompt": "Hello", "max_tokens": 1})
    try:
        return (await engine.pool.request(COMPLETIONS.line, engine.trial_headers, body, timeout)).status < 500
    except (UpstreamError, HttpError):
        return False
