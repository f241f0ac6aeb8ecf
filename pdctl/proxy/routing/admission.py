"""The queue. It stands before prefill, so that no KV is computed until decode has room for it."""

import asyncio
from itertools import takewhile
from math import ceil, inf
from time import monotonic

from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.prompt import PromptOverlap
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.table import Upstream, UpstreamTable
from pdctl.proxy.wire.errors import HttpError

QUEUED_BODIES = 8  # the queue's bytes, in bodies of the largest size
ANSWER_TOKENS = 128  # of KV space, kept for each request beside its prompt's
OVERTAKING_SECONDS = 10  # how long a request that waits for KV space lets smaller ones pass
MIN_TURNS = 16  # before the queue's pace counts as measured


class Admission(dict[str, "AdmissionQueue"]):
    """A queue for each deployment, so that a busy model keeps no other waiting."""

    def __init__(self, upstreams: UpstreamTable, settings: Settings) -> None:
        self._upstreams, self._settings = upstreams, settings
        upstreams.listeners.append(self.resize)

    def __missing__(self, deployment: str) -> "AdmissionQueue":
        queue = self[deployment] = AdmissionQueue(self._upstreams, self._settings, deployment)
        return queue

    @property
    def active(self) -> int:
        return sum(queue.active for queue in self.values())

    @property
    def queued(self) -> int:
        return sum(queue.queued for queue in self.values())

    def resize(self) -> None:
        for queue in self.values():
            queue.resize()


class AdmissionQueue:
    def __init__(self, upstreams: UpstreamTable, settings: Settings, deployment: str) -> None:
        self._deployment = deployment
        self._upstreams = upstreams
        self._settings = settings
        self._capacity = settings.max_active
        self._kv_capacity = self._longest_prompt = inf
        self._places: dict[RequestBody, int] = {}  # with the KV space of each
        self._kv_tokens = 0
        self._overlap = PromptOverlap()
        self._turns: dict[RequestBody, tuple[asyncio.Future[None], float]] = {}  # in order of arrival
        self._aside: set[RequestBody] = set()
        self._queued_bytes = 0
        self._busy_since, self._turns_given = 0.0, 0  # since the queue was last empty or paused
        self.resize()

    @property
    def active(self) -> int:
        return len(self._places)

    @property
    def queued(self) -> int:
        return len(self._turns) + len(self._aside)

    def try_enter(self, body: RequestBody) -> bool:
        if self._turns and monotonic() - next(iter(self._turns.values()))[1] > OVERTAKING_SECONDS:
            return False
        return self._take_place(body)

    async def wait(self, body: RequestBody, arrived: float) -> None:
        """Queues a request until it holds a place. `leave` must follow, whatever happens."""
        timeout, now = self._settings.first_token_timeout, monotonic()
        upstreams = self._upstreams
        if not self._turns or upstreams.is_paused or self._busy_since < upstreams.resumed_at:
            self._busy_since, self._turns_given = now, 0
        is_measured = self._turns_given >= max(MIN_TURNS, self.active)  # places come free in bursts
        pace = (now - self._busy_since) / self._turns_given if is_measured else 0
        if not self._has_room(body):
            raise overloaded("The queue is full.", pace)
        # One that was held for prefill comes back, and belongs before those that arrived meanwhile.
        later = list(takewhile(lambda other: self._turns[other][1] > arrived, reversed(self._turns)))
        if (wait := pace * (len(self._turns) - len(later) + 1)) > timeout:
            raise too_late(wait, timeout, wait - timeout)
        turn = asyncio.get_running_loop().create_future()
        self._turns[body] = turn, arrived
        for other in reversed(later):
            self._turns[other] = self._turns.pop(other)
        self._queued_bytes += body.size
        try:
            while not turn.done() and (left := upstreams.deadline(arrived) - monotonic()) > 0:
                await asyncio.wait([turn], timeout=min(left, timeout))
        finally:
            self._turns.pop(body, None)
            self._queued_bytes -= body.size
        if not turn.done():
            raise overloaded(f"No engine had room within {timeout:g} s.", pace)

    def step_aside(self, body: RequestBody) -> None:
        """A request that waits for prefill lends its place to others, if the queue has room for it."""
        if self._has_room(body):
            self.leave(body)
            self._aside.add(body)
            self._queued_bytes += body.size

    def step_back(self, body: RequestBody) -> bool:
        """Whether it holds a place again. If not, it has to `wait`."""
        if body in self._places:
            return True
        self.leave(body)
        return self._take_place(body)

    def leave(self, body: RequestBody) -> None:
        if body in self._places:
            self._kv_tokens -= self._places.pop(body)
            self._overlap.remove(body.prompt)
        elif body in self._aside:
            self._aside.remove(body)
            self._queued_bytes -= body.size
        if self._turns:
            self._let_in()

    def resize(self) -> None:
        # With no engine at all, requests still pass, and learn at once whether one is expected.
        groups = self._upstreams.groups
        engines = groups.deployments.get(self._deployment, groups.others).generators
        self._capacity = self._settings.max_active * max(len(engines), 1)
        capacities = [engine.cache.capacity or inf for engine in engines] or [inf]
        self._kv_capacity = sum(capacities)
        self._longest_prompt = min(max(capacities), max(map(_context_length, engines), default=inf))
        self._let_in()

    def _has_room(self, body: RequestBody) -> bool:
        settings = self._settings
        is_within_bytes = self._queued_bytes + body.size <= QUEUED_BODIES * settings.max_body
        return self.queued < settings.max_queue and is_within_bytes

    def _take_place(self, body: RequestBody) -> bool:
        if len(self._places) >= self._capacity:
            return False
        tokens = 0
        # No wait makes room for a prompt beyond every cache or context, and all others would wait behind it.
        if self._kv_capacity < inf and 0 < body.prompt.tokens <= self._longest_prompt:
            tokens = body.prompt.tokens - self._overlap.shared_tokens(body.prompt) + ANSWER_TOKENS
            # Each engine may have one request whatever its size, which is only an estimate.
            is_crowded = len(self._places) * self._settings.max_active >= self._capacity
            if is_crowded and self._kv_tokens + tokens > self._kv_capacity:
                return False
            self._overlap.add(body.prompt)
        self._places[body] = body.kv_tokens = tokens
        self._kv_tokens += tokens
        return True

    def _let_in(self) -> None:
        while self._turns and self._take_place(body := next(iter(self._turns))):
            self._turns.pop(body)[0].set_result(None)
            self._turns_given += 1


def _context_length(engine: Upstream) -> float:
    length = engine.listing.cards.get(engine.listing.base_model, {}).get("max_model_len")
    return length if type(length) is int else inf


def overloaded(reason: str, retry_after: float = 1) -> HttpError:
    return HttpError(429, f"{reason} Try again later.", b"retry-after: %d\r\n" % max(ceil(retry_after), 1))


def too_late(seconds: float, timeout: float, retry_after: float) -> HttpError:
    reason = f"The first token would take about {seconds:.0f} s, and the limit is {timeout:g} s."
    return overloaded(reason, retry_after)
