"""Small requests that the proxy makes of an engine on its own account."""

import orjson

from pdctl.proxy.request.routes import COMPLETIONS
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

PATIENCE = 2  # timeouts: progress that is seen after the first may date from before the trial


async def passes_trial(engine: Upstream, timeout: float) -> bool:
    """Whether it computes a token. Its /health stays 200 with a frozen worker."""
    body = orjson.dumps({"prompt": "Hello", "max_tokens": 1})
    try:
        reply = await engine.pool.request(
            COMPLETIONS.line, engine.trial_headers, body, timeout, None, PATIENCE
        )
    except UpstreamError as error:
        return error.fault is UpstreamFault.OVERDUE  # it is busy computing for others
    except HttpError:
        return False
    return reply.status < 500
