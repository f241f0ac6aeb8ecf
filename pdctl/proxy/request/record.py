"""What is known of one request, at any moment: whose it is, where it is, its tokens and its times."""

from operator import attrgetter
from time import monotonic
from typing import Literal, get_args

from pdctl.proxy.metrics import ProxyMetrics
from pdctl.proxy.upstreams.table import Upstream

# In `transfer`, decode has prefill's handle and has not yet made a token of its own.
Stage = Literal["queue", "prefill", "transfer", "decode"]

_name = attrgetter("name")
# `%d` is quicker than an f-string's `int()`.
_TIMINGS = {stage: f"{stage};dur=%d, ".encode() for stage in get_args(Stage)}
_SUMMARY = (
    "mode=%s engines=%s retries=%d ms=%d prompt=%d cached=%d loaded=%d computed=%d answer=%d "
    "queue_ms=%d prefill_ms=%d transfer_ms=%d first_token_ms=%s longest_gap_ms=%d"
)


class RequestRecord:
    """The counts are the client's: a retry or a continuation adds nothing for work that is done again."""

    __slots__ = (
        *(
            "_is_counted",
            "_metrics",
            "answer_tokens",
            "began",
            "cached_tokens",
            "client",
            "computes",
            "engines",
        ),
        *("first_token_at", "has_begun", "id", "last_token_at", "loaded_tokens", "longest_gap", "mode"),
        *("model", "prompt_tokens", "recent_gap", "recorded", "retries", "seconds", "stage", "stage_began"),
    )

    def __init__(self, metrics: ProxyMetrics, request_id: str) -> None:
        self.id = request_id
        self.client = ""  # its key's name, which is safe to show
        self.model = ""
        self.computes = False  # unlike a lookup, or a request that was refused for its key or its route
        self.stage: Stage = "queue"
        self.began = self.stage_began = monotonic()
        self.seconds: dict[Stage, float] = {}  # in each stage that it has left
        self.first_token_at = self.last_token_at = 0.0
        self.longest_gap = 0.0
        self.recent_gap = 0.0  # the longest since `Activity` last counted it
        self.prompt_tokens = 0  # until an engine says
        self.cached_tokens = 0  # those of the prompt that no engine had to compute
        self.loaded_tokens = 0  # those whose KV the answering engine copied: from prefill, a peer or a disk
        self.answer_tokens = 0  # so far
        self.recorded: tuple[int, ...] = ()  # what the usage recorder has of it
        self.has_begun = False  # a stream has had a token from its engine's own step, and not just prefill's
        self.mode = ""  # of the last attempt
        self.engines: list[Upstream] = []  # every one that was asked, in order
        self.retries = 0
        self._metrics = metrics
        self._is_counted = False

    def enter(self, stage: Stage) -> None:
        now, seconds = monotonic(), self.seconds
        seconds[self.stage] = seconds.get(self.stage, 0.0) + now - self.stage_began
        self.stage, self.stage_began = stage, now

    def backdate(self, stage: Stage, seconds: float) -> None:
        """The present stage began with so long in another, as only the engine could see."""
        self.seconds[stage] = self.seconds.get(stage, 0.0) + seconds
        self.seconds[self.stage] = self.seconds.get(self.stage, 0.0) - seconds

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
        now, seconds, header = monotonic(), self.seconds, b"server-timing: "
        if not (self.first_token_at and self.stage == "decode"):
            seconds = {**seconds, self.stage: seconds.get(self.stage, 0.0) + now - self.stage_began}
        for stage in seconds:
            header += _TIMINGS[stage] % (seconds[stage] * 1000)
        whole = b"%bfirst_token;dur=%d\r\n" if self.first_token_at else b"%btotal;dur=%d\r\n"
        return whole % (header, (now - self.began) * 1000)

    def summary(self) -> str:
        """Once it has left its last stage."""
        seconds, began, prompt, cached = self.seconds, self.began, self.prompt_tokens, self.cached_tokens
        return _SUMMARY % (
            self.mode or "-",
            ",".join(map(_name, self.engines)) or "-",
            self.retries,
            (self.stage_began - began) * 1000,
            prompt,
            cached,
            self.loaded_tokens,
            prompt - cached,
            self.answer_tokens,
            seconds.get("queue", 0) * 1000 if self.computes else 0,
            seconds.get("prefill", 0) * 1000,
            seconds.get("transfer", 0) * 1000,
            int((self.first_token_at - began) * 1000) if self.first_token_at else "-",
            self.longest_gap * 1000,
        )
