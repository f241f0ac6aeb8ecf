"""Small requests that the proxy makes of an engine on its own account."""

import orjson

from pdctl.proxy.request.replies import check_answer
from pdctl.proxy.request.routes import COMPLETIONS
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

PATIENCE = 2  # timeouts: progress that is seen after the first may date from before the trial
_TRIALS = (
    (COMPLETIONS.line, orjson.dumps({"prompt": "Hello", "max_tokens": 1})),
    (b"POST /pooling", orjson.dumps({"input": "Hello"})),  # embedding and reranking models both have it
)


async def passes_trial(engine: Upstream, timeout: float) -> bool:
    """Whether it computes anything. Its /health stays 200 with a frozen worker."""
    try:
        for line, body in _TRIALS:
            reply = await engine.pool.request(
                line, engine.health.trial_headers, body, timeout, None, PATIENCE
            )
            if reply.status != 404:
                break
        if reply.status == 200:
            check_answer(reply)
    except UpstreamError as error:
        return error.fault is UpstreamFault.OVERDUE  # it is busy computing for others
    except HttpError:
        return False
    return reply.status < 500
