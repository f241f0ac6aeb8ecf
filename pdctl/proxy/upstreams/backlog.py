"""The prompts that one engine has yet to compute, and how fast it computes them.

vLLM takes prompts in order of arrival. So a prefill gets only enough long ones to keep it busy, and the
others are held here, where shorter ones can overtake them.
"""

import asyncio
from math import inf
from operator import attrgetter
from time import monotonic

from pdctl.proxy.request.prompt import Prompt, PromptOverlap

BUSY_SECONDS = 0.5  # of work in the engine: enough to fill its batches, and to cover the next one's way there
SHORT_TOKENS = 512
AGEING = 10  # a held prompt yields to later ones for so many times its own duration, at most
MAX_YIELD_SECONDS = 120  # or a very long one would yield until its request timed out
# Until the speed is measured.
BUSY_TOKENS = 4096
GUESSED_TOKEN_SECONDS = 0.001
MIN_SAMPLE_TOKENS = 256  # the time of fewer is mostly a request's fixed cost
SAMPLE_DECAY = 0.8

_rank = attrgetter("rank")


class PromptJob:
    __slots__ = ("prompt", "rank", "tokens", "turn")

    rank: float  # of held jobs, the lowest goes first
    turn: "asyncio.Future[bool]"  # of a held job: True to go, False to be routed again

    def __init__(self, prompt: Prompt, tokens: int) -> None:
        self.prompt = prompt
        self.tokens = tokens  # that are not cached


class Backlog:
    def __init__(self) -> None:
        self.tokens = 0  # of the jobs in the engine
        self.held: list[PromptJob] = []
        self.overlap = PromptOverlap()
        self.token_seconds = 0.0  # 0 until it is measured
        self.measured_at = -inf
        self._short_tokens = SHORT_TOKENS  # a job of up to so many is never held
        self._jobs: set[PromptJob] = set()
        self._long: set[PromptJob] = set()
        self._unobserved: dict[PromptJob, float] = {}  # with the time when each should be done
        self._sample_began, self._sample_tokens, self._is_sample_valid = 0.0, 0, True
        self._total_seconds = self._total_tokens = 0.0

    def remaining(self, now: float) -> float:
        """The tokens in the engine, less those that it should have computed by now."""
        if not (self.tokens and self.token_seconds):
            return self.tokens
        left = self.tokens + self._sample_tokens - (now - self._sample_began) / self.token_seconds
        return self.tokens if left > self.tokens else max(left, 1)

    def ahead_of(self, tokens: int, arrived: float, now: float) -> float:
        """The tokens that would be computed before a new job's, if nothing overtook in the engine."""
        ahead = self.remaining(now)
        if self.held and not self._overtakes(tokens):
            rank = self._rank(tokens, arrived)
            ahead += sum(job.tokens for job in self.held if job.rank <= rank)
        return ahead

    def least_wait(self, tokens: int, arrived: float, now: float, *, may_overtake: bool) -> float:
        """The seconds before a new job starts, if all goes well. 0 while the speed is unknown."""
        ahead = self.ahead_of(tokens, arrived, now)
        if may_overtake and self._overtakes(tokens):
            ahead = min(ahead, self.tokens - sum(job.tokens for job in self._long))
        return ahead * self.token_seconds

    def must_hold(self, tokens: int, now: float) -> bool:
        return bool(self._long) and not self._overtakes(tokens) and (bool(self.held) or self._is_busy(now))

    def hold(self, job: PromptJob, arrived: float) -> None:
        job.rank, job.turn = self._rank(job.tokens, arrived), asyncio.get_running_loop().create_future()
        self.held.append(job)
        self.overlap.add(job.prompt)

    def start(self, job: PromptJob, now: float, *, is_observed: bool = True) -> None:
        """The first token of an unstreamed answer can't be observed, so its job ends by the estimate."""
        if not self._jobs:
            self._sample_began, self._sample_tokens, self._is_sample_valid = now, 0, True
        self._jobs.add(job)
        self.tokens += job.tokens
        self.overlap.add(job.prompt)
        if job.tokens > self._short_tokens:
            self._long.add(job)
        if not is_observed:
            self._unobserved[job] = now + (self.remaining(now) * self.token_seconds or inf)

    def finish(self, job: PromptJob, *, is_timed: bool = False) -> None:
        """Takes a job out, wherever it is. `is_timed` says that the engine has just completed it."""
        self.overlap.remove(job.prompt)
        if job not in self._jobs:
            if job in self.held:
                self.held.remove(job)
            return
        now = monotonic()
        self._jobs.remove(job)
        self._long.discard(job)
        self._unobserved.pop(job, None)
        self.tokens -= job.tokens
        self._sample_tokens += job.tokens
        self._is_sample_valid &= is_timed
        # Unfinished jobs took some of the time, so the sample runs on until they are the smaller part.
        if self._sample_tokens >= self.tokens and self._sample_tokens >= MIN_SAMPLE_TOKENS:
            self._end_sample(now)
        if self.held:
            self._release(now)

    def sweep(self, now: float) -> None:
        for job in [job for job, due in self._unobserved.items() if due < now]:
            self.finish(job)
        self._release(now)

    def turn_away(self, count: int | None = None) -> None:
        """Has held jobs routed again: all, or the first few."""
        for job in sorted(self.held, key=_rank)[:count]:
            self.finish(job)
            job.turn.set_result(False)

    def forget_speed(self) -> None:
        self.token_seconds = self._total_seconds = self._total_tokens = 0.0
        self.measured_at, self._short_tokens = -inf, SHORT_TOKENS

    def _end_sample(self, now: float) -> None:
        # An unobserved job may have been done long ago, and the time since then is not a prompt's.
        if self._is_sample_valid and not self._unobserved and now > self._sample_began:
            self._total_seconds = self._total_seconds * SAMPLE_DECAY + now - self._sample_began
            self._total_tokens = self._total_tokens * SAMPLE_DECAY + self._sample_tokens
            self.token_seconds, self.measured_at = self._total_seconds / self._total_tokens, now
            self._short_tokens = max(SHORT_TOKENS, int(BUSY_SECONDS / 4 / self.token_seconds))
        self._sample_began, self._sample_tokens, self._is_sample_valid = now, 0, True

    def _release(self, now: float) -> None:
        """One long job is always let in, so that no flood of short ones can starve them."""
        while self.held and not (self._long and self._is_busy(now)):
            job = min(self.held, key=_rank)
            self.held.remove(job)
            self.start(job, now)
            job.turn.set_result(True)

    def _is_busy(self, now: float) -> bool:
        if self.token_seconds:
            return self.remaining(now) * self.token_seconds >= BUSY_SECONDS
        return self.tokens >= BUSY_TOKENS

    def _overtakes(self, tokens: int) -> bool:
        if tokens <= self._short_tokens:
            return True
        return bool(self._long) and all(2 * tokens <= job.tokens for job in self._long)

    def _rank(self, tokens: int, arrived: float) -> float:
        return arrived + min(
            AGEING * tokens * (self.token_seconds or GUESSED_TOKEN_SECONDS), MAX_YIELD_SECONDS
        )
