"""What is known of one request, at any moment: whose it is, where it is, its tokens and its times."""

from functools import cache
from operator import attrgetter
from time import monotonic
from typing import Literal

from pdctl.proxy.metrics import ProxyMetrics
from pdctl.proxy.upstreams.table import Upstream

# In `transfer`, decode has prefill's handle and has not yet made a token of its own.
Stage = Literal["queue", "prefill", "transfer", "decode"]

_name = attrgetter("name")
# `%d` is quicker than an f-string's `int()`.
_SUMMARY = (
    "mode=%s engines=%s retries=%d ms=%d prompt=%d cached=%d loaded=%d computed=%d answer=%d "
    "queue_ms=%d prefill_ms=%d transfer_ms=%d first_token_ms=%s longest_gap_ms=%d"
)


class RequestRecord:
    """The counts are the client's: a retry or a continuation adds nothing for work that is done again."""

    __slots__ = (
        *("_is_counted", "_metrics", "answer_tokens", "began", "cached_tokens", "client", "computes"),
        *("engines", "first_token_at", "has_begun", "id", "last_token_at", "loaded_tokens", "longest_gap"),
        *("mode", "model", "ms", "prompt_tokens", "recent_gap", "recorded", "retries", "stage"),
        "stage_began",
    )

    def __init__(self, metrics: ProxyMetrics, request_id: str) -> None:
        self.id = request_id
        self.client = ""  # its key's name, which is safe to show
        self.model = ""
        self.computes = False  # unlike a lookup, or a request that was refused for its key or its route
        self.stage: Stage = "queue"
        self.began = self.stage_began = monotonic()
        self.ms: dict[Stage, float] = {}  # in each stage that it has left
        self.first_token_at = self.last_token_at = 0.0
        self.longest_gap = 0.0
        self.recent_gap = 0.0  # the longest since `Activity` last counted it
        self.prompt_tokens = 0  # until an engine says
        self.cached_tokens = 0  # those of the prompt that no engine had to compute
        self.loaded_tokens = 0  # those whose KV the answering engine copied: from prefill, a peer or a disk
        self.answer_tokens = 0  # so far
        self.recorded = 0, 0, 0, 0  # what the usage recorder has of it
        self.has_begun = False  # a stream has had a token from its engine's own step, and not just prefill's
        self.mode = ""  # of the last attempt
        self.engines: list[Upstream] = []  # every one that was asked, in order
        self.retries = 0
        self._metrics = metrics
        self._is_counted = False

    def enter(self, stage: Stage) -> None:
        now = monotonic()
        self.ms[self.stage] = self.ms.get(self.stage, 0.0) + (now - self.stage_began) * 1000.0
        self.stage, self.stage_began = stage, now

    def backdate(self, stage: Stage, ms: float) -> None:
        """The present stage began with so long in another, as only the engine could see."""
        self.ms[stage] = self.ms.get(stage, 0.0) + ms
        self.ms[self.stage] = self.ms.get(self.stage, 0.0) - ms

    def note_prompt(self, tokens: int, cached: int) -> None:
        """Some reports lack the cached tokens, or have only a part of them, so the highest holds."""
        if tokens == self.prompt_tokens and cached < self.cached_tokens:
            return
        if tokens:
            self.prompt_tokens, self.cached_tokens = tokens, min(cached, tokens)

    def add_tokens(self, count: int) -> None:
        """Of a stream, as they go to the client."""
        now = monotonic()
        self.answer_tokens += count
        if not self.last_token_at:
            self.first_token_at = self.first_token_at or now
        elif now - self.last_token_at > self.recent_gap:
            self.recent_gap = gap = now - self.last_token_at
            if gap > self.longest_gap:
                self.longest_gap = gap
        self.last_token_at = now

    def count(self) -> None:
        """Adds its mode and its first token to the metrics. Only the first call counts."""
        if self._is_counted:
            return
        self._is_counted = True
        metrics = self._metrics
        if self.mode:
            metrics.routed[self.mode] += 1
        if self.mode == "fallback":
            metrics.totals["fallbacks"] += 1
        if self.first_token_at:
            metrics.first_token_seconds.observe(self.first_token_at - self.began)

    def server_timing(self) -> bytes:
        """The header, with the stages so far. A stream's head leaves with its first token."""
        if not (self.first_token_at and self.stage == "decode"):
            self.enter(self.stage)
        form = _timing_form("first_token" if self.first_token_at else "total", *self.ms)
        return form % (*self.ms.values(), (self.stage_began - self.began) * 1000.0)

    def summary(self) -> str:
        """Once it has left its last stage."""
        ms, began, prompt, cached = self.ms, self.began, self.prompt_tokens, self.cached_tokens
        return _SUMMARY % (
            self.mode or "-",
            ",".join(map(_name, self.engines)) or "-",
            self.retries,
            (self.stage_began - began) * 1000.0,
            prompt,
            cached,
            self.loaded_tokens,
            prompt - cached,
            self.answer_tokens,
            ms.get("queue", 0) if self.computes else 0,
            ms.get("prefill", 0),
            ms.get("transfer", 0),
            int((self.first_token_at - began) * 1000.0) if self.first_token_at else "-",
            self.longest_gap * 1000.0,
        )


@cache
def _timing_form(whole: str, *stages: Stage) -> bytes:
    return f"server-timing: {', '.join(f'{name};dur=%d' for name in (*stages, whole))}\r\n".encode()
