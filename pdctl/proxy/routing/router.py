"""Which way a request takes, and on which engines: where its first token comes soonest, stalling nobody."""

import sys
from collections.abc import Container
from math import inf
from operator import attrgetter

from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.prompt import Prompt
from pdctl.proxy.routing.fair import Share
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.backlog import GUESSED_TOKEN_SECONDS, SHORT_TOKENS
from pdctl.proxy.upstreams.groups import EngineGroup
from pdctl.proxy.upstreams.table import Upstream, UpstreamTable

DEFAULT_GAP_TOKENS = 256
ANSWER_COST = 256  # in prompt tokens: with nothing to compute, load still counts
CONVERSATION_SLACK = 8  # requests added to every engine's load, so that a small difference moves no chat
FULL_PENALTY = 100  # for an engine whose KV cache has no room
LOAD_COST = 0.05  # of loading a token's KV from a peer or the disk, against computing it
IDLE_STALL_SECONDS = 2.0  # the longest that an idle decode may keep the next request waiting
MIN_SAVING_SECONDS = 0.05
SHARES_CACHE = "tmpfs"  # the connector whose engines load from each other's prefix caches
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_load = attrgetter("usage.requests")


class Router:
    def __init__(self, upstreams: UpstreamTable, settings: Settings) -> None:
        # The setting if there is one, else the prompt tokens that decode computes in one token gap.
        self.min_split_tokens = 0
        self._upstreams = upstreams
        self._settings = settings
        self.set_threshold(None)

    def set_threshold(self, tokens: int | None) -> None:
        """Also after a change of the settings."""
        self._weighs_cost = self._settings.routing == "auto" and self._settings.min_split_tokens is None
        choices = (tokens, self._settings.min_split_tokens, DEFAULT_GAP_TOKENS)
        self.min_split_tokens = next(choice for choice in choices if choice is not None)

    def choose(
        self,
        body: RequestBody,
        avoid: Container[Upstream],
        arrived: float,
        now: float,
        within: EngineGroup | None = None,
        share: Share | None = None,
    ) -> tuple[str, Upstream, int] | None:
        """The mode, the engine for its first step, and the tokens that this has to compute.

        A broken stream stays `within` the group that began it.
        """
        groups = self._upstreams.groups
        group = (
            within or (not avoid and groups.by_model.get(body.model)) or groups.of_model(body.model, avoid)
        )
        prefills, decodes, unified = group.prefills, group.decodes, group.unified
        if avoid:
            prefills, decodes, unified = (without(avoid, engines) for engines in (prefills, decodes, unified))
        if group.contexts_differ and unified:
            prefills, decodes, unified = _with_room(body, prefills, decodes, unified)
        if decodes:
            prefills = [
                each for each in prefills if each.partners is None or not each.partners.isdisjoint(decodes)
            ]
        if unified and not (prefills and decodes and min(map(_load, decodes)) < min(map(_load, unified))):
            mode, engines = "unified", unified
        elif decodes and not body.can_split:
            mode, engines = "unsplittable", decodes
        elif decodes and self._settings.routing == "auto" and body.tokens < self.min_split_tokens:
            mode, engines = "short", decodes
        elif decodes and prefills:
            return self._split_or_not(body, group, prefills, decodes, arrived, now, share)
        elif decodes and self._weighs_cost and self._is_brief(body, *self._weigh(decodes, body, now)):
            mode, engines = "short", decodes
        elif decodes or prefills:
            if not self._upstreams.may_fall_back:
                return None
            mode, engines = "fallback", decodes or prefills
        else:
            # Only what was under way before a drain may prolong it, or it might never end.
            draining = without(avoid, group.draining)
            engines = [each for each in draining if within or arrived < each.health.draining_since]
            if not engines:
                return None
            mode = "fallback"
        engine, tokens = self._weigh(engines, body, now)
        return mode, _to_back(engines, engine), tokens

    def pick_decode(
        self,
        body: RequestBody,
        prefill: Upstream,
        avoid: Container[Upstream],
        now: float,
        *,
        has_handle: bool,
    ) -> Upstream | None:
        """The decode that is to read this prefill's KV, if there is any to read."""
        decodes = everyone = self._upstreams.groups.of_engine(prefill, body.model).decodes
        if avoid:
            decodes = without(avoid, decodes)
        if has_handle and prefill.partners is not None:
            decodes = [decode for decode in decodes if decode in prefill.partners]
        if len(decodes) > 1:
            return _to_back(everyone, self._weigh(decodes, body, now)[0])
        return decodes[0] if decodes else None

    def _split_or_not(
        self,
        body: RequestBody,
        group: EngineGroup,
        prefills: list[Upstream],
        decodes: list[Upstream],
        arrived: float,
        now: float,
        share: Share | None,
    ) -> tuple[str, Upstream, int]:
        prefill, tokens, ahead = self._weigh_prefills(prefills, body.prompt, arrived, now, share)
        if self._weighs_cost and self._may_skip_prefill(body.prompt, prefill, tokens, ahead, decodes):
            decode, uncached = self._weigh(decodes, body, now)
            is_brief = self._is_brief(body, decode, uncached)
            if is_brief or not decode.usage.requests:
                measured = decode.backlog.token_seconds
                pace = prefill.backlog.token_seconds or measured or GUESSED_TOKEN_SECONDS
                direct = (decode.backlog.remaining(now) + decode.backlog.held.size + uncached) * (
                    measured or pace
                )
                saving = (ahead + tokens) * pace - direct
                if is_brief:  # unless it would wait there for long
                    is_direct = not (measured and decode.backlog.tokens) or saving > -direct / 2
                else:  # it stalls nobody now, but it would those who come next
                    is_bounded = direct <= IDLE_STALL_SECONDS and bool(measured or uncached <= SHORT_TOKENS)
                    is_direct = is_bounded and saving > max(direct / 4, MIN_SAVING_SECONDS)
                if is_direct:
                    return "short", _to_back(decodes, decode), uncached
        return "split", _to_back(group.prefills, prefill), tokens

    def _may_skip_prefill(
        self, prompt: Prompt, prefill: Upstream, tokens: int, ahead: float, decodes: list[Upstream]
    ) -> bool:
        """False for most new prompts, which saves weighing the decodes for them."""
        if prompt.tokens < self.min_split_tokens or (
            prefill.connector == SHARES_CACHE and tokens < prompt.tokens
        ):
            return True
        is_quick = 0 < (ahead + tokens) * prefill.backlog.token_seconds <= MIN_SAVING_SECONDS
        for decode in decodes:
            if decode.cache.may_hold(prompt) or not (is_quick or decode.usage.requests):
                return True
        return False

    def _is_brief(self, body: RequestBody, decode: Upstream, uncached: int) -> bool:
        """Whether running streams can bear it. Only whole blocks are cached, so a hit leaves part of one."""
        is_hit = uncached != body.prompt.tokens
        return uncached < self.min_split_tokens + is_hit * decode.cache.block_tokens

    def _weigh(self, engines: list[Upstream], body: RequestBody, now: float) -> tuple[Upstream, int]:
        """The best engine to generate on, and the tokens that it would compute if it had no handle.

        The cost is the work before the first token, times the requests that share the engine. So a cached
        prefix attracts requests only until computing it elsewhere is the smaller harm.
        """
        prompt, least, least_if_continued = body.prompt, inf, inf
        is_conversation = False
        not_on_disk = self._upstreams.disk.uncached(prompt, engines[0].fingerprint)
        for engine in engines:
            own, is_continued = engine.cache.look_up(prompt)
            uncached = own if own < not_on_disk else not_on_disk
            is_conversation |= is_continued
            ahead = engine.backlog.remaining(now) + engine.backlog.held.size if engine.backlog.tokens else 0
            work = engine.slowness * (ahead + uncached + LOAD_COST * (own - uncached) + ANSWER_COST)
            if 0 < engine.cache.capacity < engine.usage.kv_tokens + own:
                work *= FULL_PENALTY
            if (cost := work * (engine.usage.requests + 1)) < least:
                least, best = cost, (engine, uncached)
            if (cost := work * (engine.usage.requests + CONVERSATION_SLACK)) < least_if_continued:
                least_if_continued, best_if_continued = cost, (engine, uncached)
        engine, uncached = best_if_continued if is_conversation else best
        # Not from other decodes, whose caches are private if the tmpfs lacked room.
        if engine.connector == SHARES_CACHE and engine.role == "decode":
            uncached = min(
                uncached, _least_uncached(self._upstreams.groups.of_engine(engine).prefills, prompt)
            )
        return engine, uncached

    def _weigh_prefills(
        self, engines: list[Upstream], prompt: Prompt, arrived: float, now: float, share: Share | None
    ) -> tuple[Upstream, int, float]:
        """The best prefill, the tokens that it would compute, and those that come before them."""
        least, unshared = inf, self._upstreams.disk.uncached(prompt, engines[0].fingerprint)
        if engines[0].connector == SHARES_CACHE:
            peers = self._upstreams.groups.of_engine(engines[0])
            unshared = min(unshared, _least_uncached(peers.prefills + peers.decodes, prompt))
        for engine in engines:
            backlog, ahead = engine.backlog, 0.0
            own = engine.cache.look_up(prompt)[0]
            if backlog.tokens and (rest := prompt.tokens - backlog.overlap.shared_tokens(prompt)) < own:
                own = rest or 1
            tokens = min(own, unshared)
            if backlog.tokens:
                ahead = backlog.ahead_of(tokens, arrived, now, share)
            # Its own tokens count twice, since they also delay whatever comes after it.
            cost = (ahead + 2 * tokens + LOAD_COST * (own - tokens)) * engine.slowness
            if cost < least:
                least, best = cost, (engine, tokens, ahead)
        return best


def least_loaded(engines: list[Upstream]) -> Upstream:
    return min(engines, key=_load)


def _with_room(body: RequestBody, *roles: list[Upstream]) -> list[list[Upstream]]:
    """Without the engines whose context may be too short for a request that another can take."""
    longest = max(engine.listing.context for engines in roles for engine in engines)
    limits = (body.document.get(name) for name in _LIMITS)
    # The prompt counts twice, since its length is an estimate.
    needed = min(2 * body.tokens + max((each for each in limits if type(each) is int), default=0), longest)
    short = {engine for engines in roles for engine in engines if engine.listing.context < needed}
    return [without(short, engines) for engines in roles]


def without(avoid: Container[Upstream], engines: list[Upstream]) -> list[Upstream]:
    return [engine for engine in engines if engine not in avoid] if avoid else engines


def _least_uncached(engines: list[Upstream], prompt: Prompt) -> int:
    return min([engine.cache.look_up(prompt)[0] for engine in engines], default=sys.maxsize)


def _to_back(engines: list[Upstream], chosen: Upstream) -> Upstream:
    """The first of equals is chosen, so this makes equals take turns."""
    engines.remove(chosen)
    engines.append(chosen)
    return chosen
