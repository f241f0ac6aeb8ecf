"""The prompts that one engine has yet to compute, and how fast it computes them.

vLLM takes prompts in order of arrival. So a prefill gets only enough long ones to keep it busy, and the
others are held here, where shorter ones can overtake them. Where there are several clients, that goes for
short prompts and for every role too, or one client's flood would wait inside vLLM, ahead of everyone.
"""

import asyncio
from math import inf
from time import monotonic

from pdctl.proxy.request.prompt import Prompt, PromptOverlap
from pdctl.proxy.routing.fair import FairQueue, Share, Ticket

BUSY_SECONDS = 0.5  # of work in the engine: enough to fill its batches, and to cover the next one's way there
ALONE_SECONDS = 10  # since another client's last prompt
SHORT_TOKENS = 512
MIN_STEP_TOKENS = 256  # fewer leave a step part empty, however slow the engine is
AGEING = 10  # a held prompt yields to later ones for so many times its own duration, at most
MAX_YIELD_SECONDS = 120  # or a very long one would yield until its request timed out
# Until the speed is measured.
BUSY_TOKENS = 4096
GUESSED_TOKEN_SECONDS = 0.001
MIN_SAMPLE_TOKENS = 256  # the time of fewer is mostly a request's fixed cost
SAMPLE_DECAY = 0.8


class PromptJob:
    __slots__ = ("prompt", "ticket", "tokens")

    def __init__(self, prompt: Prompt, tokens: int, ticket: Ticket) -> None:
        self.prompt = prompt
        self.tokens = tokens  # that are not cached
        self.ticket = ticket  # whose turn, if the job is held, is True to go and False to be routed again


class Backlog:
    def __init__(self) -> None:
        self.tokens = 0  # of the jobs in the engine
        self.held: FairQueue[PromptJob] = FairQueue()
        self.overlap = PromptOverlap()
        self.token_seconds = 0.0  # 0 until it is measured
        self.measured_at = -inf
        self._short_tokens = SHORT_TOKENS  # a job of up to so many is never held
        self._jobs: dict[PromptJob, None] = {}  # the oldest first
        self._clients: dict[Share, int] = {}  # with the number of their jobs
        self._last_share: Share | None = None
        self._shared_at = -inf  # when a job last followed another client's
        self._long: set[PromptJob] = set()
        self._unobserved: dict[PromptJob, float] = {}  # with the time when each should be done
        self._is_watched = False  # the engine's metrics say how many requests it runs
        self._sample_began, self._sample_tokens, self._is_sample_valid = 0.0, 0, True
        self._total_seconds = self._total_tokens = 0.0

    @property
    def needs_watching(self) -> bool:
        """Whether held jobs wait for some whose end only the engine's metrics can show."""
        return bool(self._is_watched and self._unobserved and self.held)

    def remaining(self, now: float) -> float:
        """The tokens in the engine, less those that it should have computed by now."""
        if not (self.tokens and self.token_seconds):
            return self.tokens
        left = self.tokens + self._sample_tokens - (now - self._sample_began) / self.token_seconds
        return self.tokens if left > self.tokens else max(left, 1)

    def ahead_of(self, tokens: int, arrived: float, now: float, share: Share | None) -> float:
        """The tokens that would be computed before a new job's, if nothing overtook in the engine."""
        ahead = self.remaining(now)
        if self.held.items and not self._overtakes(tokens):
            ahead += self.held.ahead_of(share, self._rank(tokens, arrived), tokens)
        return ahead

    def least_wait(self, job: PromptJob, now: float, *, may_overtake: bool) -> float:
        """The seconds before a new job starts, if all goes well. 0 while the speed is unknown."""
        ahead = self.ahead_of(job.tokens, job.ticket.arrived, now, job.ticket.share)
        if may_overtake and self._overtakes(job.tokens):
            ahead = min(ahead, self._short_total)
        return ahead * self.token_seconds

    def must_hold(self, job: PromptJob, now: float) -> bool:
        share, held = job.ticket.share, self.held
        if not job.ticket.is_shared:
            return bool(self._long) and not self._overtakes(job.tokens) and (bool(held) or self._is_busy(now))
        if not held.items and 0 < (self.tokens + job.tokens) * self.token_seconds < BUSY_SECONDS:
            return False
        if held.items and share.counter > held.lowest_counter:
            return True
        if share not in self._clients and held not in share.queues:  # it is next, and has nothing here
            return False
        return not (self._may_pass(job) or (not held.items and self._has_room(job, now)))

    def hold(self, job: PromptJob) -> None:
        ticket = job.ticket
        ticket.turn = asyncio.get_running_loop().create_future()
        ticket.refund()
        self.held.add(job, ticket.share, self._rank(job.tokens, ticket.arrived), job.tokens)
        self.overlap.add(job.prompt)

    def start(self, job: PromptJob, now: float) -> None:
        if not self._jobs:
            self._sample_began, self._sample_tokens, self._is_sample_valid = now, 0, True
        self._jobs[job], share = None, job.ticket.share
        self._clients[share] = self._clients.get(share, 0) + 1
        if share is not self._last_share:
            self._last_share, self._shared_at = share, now if self._last_share else -inf
        self.tokens += job.tokens
        self.overlap.add(job.prompt)
        if job.tokens > self._short_tokens:
            self._long.add(job)
        job.ticket.charge(job.tokens)

    def lose_sight_of(self, job: PromptJob, now: float) -> None:
        """An unstreamed answer shows no first token, so its job ends by the estimate or by the metrics."""
        self._unobserved[job] = now + (self.remaining(now) * self.token_seconds or inf)

    def note_waiting(self, requests: int) -> None:
        """So many of the requests that were sent to the engine have not begun to run: the newest."""
        self._is_watched = True
        if self.needs_watching:
            begun = list(self._jobs)[: max(len(self._jobs) - requests, 0)]
            for job in filter(self._unobserved.__contains__, begun):
                self.finish(job, is_timed=True)

    def finish(self, job: PromptJob, *, is_timed: bool = False) -> None:
        """Takes a job out, wherever it is. `is_timed` says that the engine has just completed it."""
        self.overlap.remove(job.prompt)
        if job not in self._jobs:
            self.held.discard(job)
            return
        now, share = monotonic(), job.ticket.share
        del self._jobs[job]
        if others := self._clients.pop(share) - 1:
            self._clients[share] = others
        self._long.discard(job)
        self._unobserved.pop(job, None)
        self.tokens -= job.tokens
        self._sample_tokens += job.tokens
        self._is_sample_valid &= is_timed
        # Unfinished jobs took some of the time, so the sample runs on until they are the smaller part.
        if self._sample_tokens >= self.tokens and self._sample_tokens >= MIN_SAMPLE_TOKENS:
            self._end_sample(now)
        if self.held.items:
            self._release(now)

    def sweep(self, now: float) -> None:
        if not self.needs_watching:  # the estimate may be from when the engine had less else to do
            for job in [job for job, due in self._unobserved.items() if due < now]:
                self.finish(job)
        self._release(now)

    def turn_away(self, count: int | None = None) -> None:
        """Has held jobs routed again: all, or the first few."""
        for _ in range(len(self.held))[:count]:
            self.finish(job := self.held.first())
            if not job.ticket.is_evicted:
                job.ticket.turn.set_result(False)

    def forget_speed(self) -> None:
        self.token_seconds = self._total_seconds = self._total_tokens = 0.0
        self.measured_at, self._short_tokens = -inf, SHORT_TOKENS

    def _end_sample(self, now: float) -> None:
        # An unobserved job may have been done long ago, and the time since then is not a prompt's.
        is_known = not self._unobserved or self.needs_watching
        if self._is_sample_valid and is_known and now > self._sample_began:
            self._total_seconds = self._total_seconds * SAMPLE_DECAY + now - self._sample_began
            self._total_tokens = self._total_tokens * SAMPLE_DECAY + self._sample_tokens
            self.token_seconds, self.measured_at = self._total_seconds / self._total_tokens, now
            self._short_tokens = max(SHORT_TOKENS, int(BUSY_SECONDS / 4 / self.token_seconds))
        self._sample_began, self._sample_tokens, self._is_sample_valid = now, 0, True

    def _release(self, now: float) -> None:
        while self.held.items:
            if (job := self.held.first()).ticket.is_evicted:
                self.finish(job)
            elif self._has_room(job, now):
                self.held.serve(job)
                self.start(job, now)
                job.ticket.turn.set_result(True)
            else:
                return

    def _has_room(self, job: PromptJob, now: float) -> bool:
        if not job.ticket.is_shared:  # one long job is always let in, so that short ones can't starve them
            return not (self._long and self._is_busy(now))
        if not self._jobs or (self._unobserved and not self._is_watched):  # whose end will not show
            return True
        last, busy = next(reversed(self._jobs)), BUSY_SECONDS / (self.token_seconds or GUESSED_TOKEN_SECONDS)
        is_long = job.tokens > max(busy, MIN_STEP_TOKENS)
        # vLLM would put both into one step, and another client's short prompt would wait out this long one.
        if is_long and job.tokens > 2 * last.tokens and last.ticket.share is not job.ticket.share:
            return False
        if self.tokens < MIN_STEP_TOKENS or self._may_pass(job):
            return True
        # Short prompts need enough for the running step and the next, or the steps get small and costly.
        wanted, most = busy if is_long else 2 * busy, 2 * busy
        is_alone = job.ticket.share is self._last_share and now - self._shared_at > ALONE_SECONDS
        # Fuller steps, for which only a newcomer's first request waits. A guessed speed may be far too high.
        if is_alone and self.token_seconds and job.tokens <= most:
            wanted, most = 2.5 * busy, 4 * busy
        # An engine may be slower than was measured, or have no room to run more. Its queue must not grow.
        behind_first = self.tokens - next(iter(self._jobs)).tokens
        return behind_first < max(most, MIN_STEP_TOKENS) and self.remaining(now) < wanted

    def _may_pass(self, job: PromptJob) -> bool:
        """Beside long jobs, with several clients. Short ones may, but not a flood of them."""
        return bool(self._long) and self._overtakes(job.tokens) and self._short_total < self._short_tokens

    @property
    def _short_total(self) -> int:
        return self.tokens - sum(job.tokens for job in self._long)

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
