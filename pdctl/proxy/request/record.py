"""What is known of one request, at any moment: whose it is, where it is, its tokens and its times."""

from operator import attrgetter
from time import monotonic
from typing import Literal

from pdctl.proxy.metrics import ProxyMetrics
from pdctl.proxy.upstreams.table import Upstream

# In `transfer`, decode has prefill's handle and has not yet made a token of its own.
Stage = Literal["queue", "prefill", "transfer", "decode"]

_name = attrgetter("name")


class RequestRecord:
    """The counts are the client's: a retry or a continuation adds nothing for work that is done again."""

    __slots__ = (
        *("_is_counted", "_metrics", "answer_tokens", "began", "cached_tokens", "client", "engines"),
        *("first_token_at", "has_begun", "id", "last_token_at", "loaded_tokens", "longest_gap", "mode"),
        *("model", "prompt_tokens", "recorded", "retries", "seconds", "stage", "stage_began"),
    )

    def __init__(self, metrics: ProxyMetrics, request_id: str) -> None:
        self.id = request_id
        self.client = ""  # its key's name, which is safe to show
        self.model = ""
        self.stage: Stage = "queue"
        self.began = self.stage_began = monotonic()
        self.seconds: dict[Stage, float] = {}  # in each stage that it has left
        self.first_token_at = self.last_token_at = 0.0
        self.longest_gap = 0.0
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
        self.stage_began += seconds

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
        elif now - self.last_token_at > self.longest_gap:
            self.longest_gap = now - self.last_token_at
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
        now, seconds, header = monotonic(), self.seconds.copy(), "server-timing: "
        if not (self.first_token_at and self.stage == "decode"):
            seconds[self.stage] = seconds.get(self.stage, 0.0) + now - self.stage_began
        for stage, spent in seconds.items():
            header += f"{stage};dur={int(spent * 1000)}, "
        whole = "first_token" if self.first_token_at else "total"
        return f"{header}{whole};dur={int((now - self.began) * 1000)}\r\n".encode()

    def summary(self, ended: float) -> str:
        engines, seconds = ",".join(map(_name, self.engines)), self.seconds
        prompt, cached = self.prompt_tokens, self.cached_tokens
        first_token = int((self.first_token_at - self.began) * 1000) if self.first_token_at else "-"
        return (
            f"mode={self.mode or '-'} engines={engines or '-'} "
            f"retries={self.retries} ms={int((ended - self.began) * 1000)} "
            f"prompt={prompt} cached={cached} loaded={self.loaded_tokens} computed={prompt - cached} "
            f"answer={self.answer_tokens} queue_ms={int(seconds.get('queue', 0) * 1000)} "
            f"prefill_ms={int(seconds.get('prefill', 0) * 1000)} "
            f"transfer_ms={int(seconds.get('transfer', 0) * 1000)} "
            f"first_token_ms={first_token} longest_gap_ms={int(self.longest_gap * 1000)}"
        )
