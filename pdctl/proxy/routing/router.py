"""Which way a request takes, and on which engines."""

from collections.abc import Container
from operator import attrgetter

from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.routing.affinity import PrefixIndex, hash_prefixes
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.table import Upstream, UpstreamTable

_load = attrgetter("in_flight")
_queue = attrgetter("queued_tokens")


class Router:
    def __init__(self, upstreams: UpstreamTable, settings: Settings) -> None:
        self.min_split_tokens = settings.min_split_tokens
        self._upstreams = upstreams
        self._settings = settings
        self._prefixes = PrefixIndex()

    def choose_mode(self, body: RequestBody, avoid: Container[Upstream]) -> tuple[str, list[Upstream]]:
        """The mode, and the engines that could take its first step. There are none if it cannot be served."""
        upstreams = self._upstreams
        prefills, decodes, unified = upstreams.prefills, upstreams.decodes, upstreams.unified
        if avoid:
            prefills, decodes, unified = (without(avoid, engines) for engines in (prefills, decodes, unified))
        if unified and not (prefills and decodes and min(map(_load, decodes)) < min(map(_load, unified))):
            return "unified", unified
        if decodes:
            if not body.can_split:
                return "unsplittable", decodes
            if self._settings.routing == "auto" and body.tokens < self.min_split_tokens:
                return "short", decodes
            if prefills:
                return "split", prefills
        return "fallback", (decodes or prefills) if self._settings.fallback else []

    def pick_prefill(self, engines: list[Upstream], body: RequestBody) -> tuple[Upstream, int]:
        """The engine that would finish this prompt first, and how many tokens it has to compute for it."""
        if len(engines) == 1:
            return engines[0], body.tokens
        prompt = body.prompt_bytes()
        prefixes = hash_prefixes(prompt, body.cache_scope)
        seen = self._prefixes.match(prefixes)
        if seen:
            cached = {engine: length * body.tokens // len(prompt) for engine, length in seen.items()}
            engine = min(engines, key=lambda engine: engine.queued_tokens - cached.get(engine, 0))
            tokens = body.tokens - cached.get(engine, 0)
        else:
            engine, tokens = min(engines, key=_queue), body.tokens
        self._prefixes.record(prefixes, engine)
        return _to_back(engines, engine), tokens


def least_loaded(engines: list[Upstream]) -> Upstream:
    return engines[0] if len(engines) == 1 else _to_back(engines, min(engines, key=_load))


def without(avoid: Container[Upstream], engines: list[Upstream]) -> list[Upstream]:
    return [engine for engine in engines if engine not in avoid] if avoid else engines


def _to_back(engines: list[Upstream], chosen: Upstream) -> Upstream:
    """`min` takes the first of equals, so this makes equals take turns."""
    engines.remove(chosen)
    engines.append(chosen)
    return chosen
