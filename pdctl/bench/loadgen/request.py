"""What the load generator sends, and what comes of it."""

from collections.abc import MutableSequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BenchRequest:
    input_len: int  # in tokens; only an estimate where `text` is given
    output_len: int
    at: float = 0.0  # seconds after the start of the run
    text: str | None = None  # else a random prompt is made
    prefix: tuple[tuple[int, int], ...] = ()  # (id, tokens) of each leading block that others may share
    group: str = ""  # a group is also reported on its own
    later_turns: tuple["BenchRequest", ...] = ()  # of the conversation that this request opens
    # These two are for a later turn, which has no time of its own.
    history_len: int = 0  # the part of `input_len` that repeats the earlier turns and their answers
    think_time: float = 0.0  # seconds after the answer before it

    @property
    def turns(self) -> tuple["BenchRequest", ...]:
        return (self, *self.later_turns)

    @property
    def new_len(self) -> int:
        return self.input_len - self.history_len


@dataclass
class RequestOutcome:
    """Filled in as the reply arrives. Times are seconds on one monotonic clock."""

    request: BenchRequest
    sent: float = 0.0
    waited: float = 0.0  # for a slot under the concurrency cap, before `sent`
    chunks: MutableSequence[float] = field(default_factory=list)  # when each chunk with choices came
    prompt_tokens: int | None = None  # these three are the server's own counts
    completion_tokens: int | None = None
    cached_tokens: int = 0
    http_status: int | None = None
    error: str = ""
    answer: list[str] | None = None  # each chunk's text, kept only until the next turn has taken it

    @property
    def input_len(self) -> int:
        return self.prompt_tokens or self.request.input_len

    @property
    def output_len(self) -> int:
        return 0 if self.error else self.completion_tokens or len(self.chunks)

    @property
    def ttft(self) -> float:
        return self.chunks[0] - self.sent if self.chunks else 0.0

    @property
    def e2el(self) -> float:
        return self.chunks[-1] - self.sent if self.chunks else 0.0

    @property
    def tpot(self) -> float:
        return (self.e2el - self.ttft) / (self.output_len - 1) if self.output_len > 1 else 0.0

    @property
    def itls(self) -> NDArray[np.float64]:
        return np.diff(np.asarray(self.chunks, dtype=np.float64))


@dataclass(frozen=True)
class Recording:
    """One run, before any statistics."""

    outcomes: tuple[RequestOutcome, ...]
    started: float
    duration: float
    send_lags: tuple[float, ...] = ()  # how late the generator launched its requests
    stalled: float = 0.0  # seconds in which it could not read, so that chunks were stamped late
    interrupted: bool = False  # Ctrl-C
    abandoned: int = 0  # requests in flight at Ctrl-C, which are neither successes nor failures
