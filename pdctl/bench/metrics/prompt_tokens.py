"""How many prompt tokens a server's engines found cached, loaded from another engine, and computed."""

import math

import httpx

from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.result import TOKEN_SOURCES, TokenSources
from pdctl.engine.metrics import EngineMetrics, parse_metrics


def read_engines(server: BenchServer) -> list[EngineMetrics]:
    """Empty unless all answer. A server that pdctl does not run may be a plain vLLM, so it is asked."""
    status = server.deployment
    urls, headers = (
        ([each.url for each in status.instances], {}) if status else ([server.url], server.headers)
    )
    try:
        with server.http_client(timeout=5) as client:
            replies = [client.get(f"{url}/metrics", headers=headers).raise_for_status() for url in urls]
        return [parse_metrics(reply.text) for reply in replies]
    except (httpx.HTTPError, ValueError):
        return []


def tokens_since(before: list[EngineMetrics], server: BenchServer) -> TokenSources | None:
    """None where the engines don't count them, or a restart set a count back."""
    if not before or not (after := read_engines(server)):
        return None
    changes = {
        source: [
            getattr(new, f"{source}_tokens") - getattr(old, f"{source}_tokens")
            for old, new in zip(before, after, strict=True)
        ]
        for source in TOKEN_SOURCES
    }
    counts = [count for each in changes.values() for count in each]
    if not any(counts) or not all(0 <= count < math.inf for count in counts):
        return None
    return TokenSources(**{source: round(sum(each)) for source, each in changes.items()})
