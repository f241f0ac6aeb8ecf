"""The queue. It stands before prefill, so that no KV is computed until decode has room for it."""

import asyncio
from math import ceil, inf
from time import monotonic

from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.request.prompt import PromptOverlap
from pdctl.proxy.routing.clients import Client
from pdctl.proxy.routing.fair import FairQueue, Heap, Share, Ticket, VirtualClock
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.table import Upstream, UpstreamTable
from pdctl.proxy.wire.errors import HttpError

QUEUED_BODIES = 8  # the queue's bytes, in bodies of the largest size
ANSWER_TOKENS = 128  # of KV space, kept for each request beside its prompt's
OVERTAKING_SECONDS = 10  # how long a request that waits for KV space lets smaller ones pass
MIN_TURNS = 16  # before the queue's pace counts as measured
SPARE = 40  # one part in so many of the places and the KV space is for clients that have no place
QUEUE_FULL = "The queue is full."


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


class WaitingRoom:
    """Bounds the requests that wait without a place. When it is full, the client with most in it loses."""

    def __init__(self, settings: Settings) -> None:
        self.count = self._bytes = 0
        self._settings = settings
        self._sizes: dict[Share, dict[Ticket, int]] = {}  # in order of arrival
        self._bytes_of: dict[Share, int] = {}
        self._heaviest: Heap[Share] = Heap()

    def enter(self, ticket: Ticket, size: int) -> bool:
        settings, share = self._settings, ticket.share
        while self.count >= settings.max_queue or self._bytes + size > QUEUED_BODIES * settings.max_body:
            if not self.count or self._load(heaviest := self._heaviest.lowest()) <= self._load(
                share, 1, size
            ):
                return False
            self.leave(newest := next(reversed(self._sizes[heaviest])))
            if not newest.turn.done():
                newest.is_evicted = True
                newest.turn.set_result(False)
        self._sizes.setdefault(share, {})[ticket] = size
        self._note(share, 1, size)
        return True

    def leave(self, ticket: Ticket) -> None:
        if ticket in (sizes := self._sizes.get(ticket.share, {})):
            self._note(ticket.share, -1, -sizes.pop(ticket))

    def _note(self, share: Share, count: int, size: int) -> None:
        self.count += count
        self._bytes += size
        self._bytes_of[share] = self._bytes_of.get(share, 0) + size
        if self._sizes[share]:
            self._heaviest.set(share, -self._load(share))
        else:
            del self._sizes[share], self._bytes_of[share]
            self._heaviest.remove(share)

    def _load(self, share: Share, more: int = 0, more_bytes: int = 0) -> float:
        """Its part of whichever bound it fills more, for its weight."""
        count = (len(self._sizes.get(share, ())) + more) / (self._settings.max_queue or 1)
        size = (self._bytes_of.get(share, 0) + more_bytes) / (QUEUED_BODIES * self._settings.max_body)
        return max(count, size) / share.client.limits.weight


class AdmissionQueue:
    def __init__(self, upstreams: UpstreamTable, settings: Settings, deployment: str) -> None:
        self._deployment = deployment
        self._upstreams = upstreams
        self._settings = settings
        self._capacity = settings.max_active
        self._kv_capacity = self._longest_prompt = inf
        self._places: dict[Ticket, RequestBody] = {}
        self._kv_tokens = 0
        self._overlap = PromptOverlap()
        self._clock = VirtualClock()
        self._shares: dict[Client, Share] = {}
        self._turns: FairQueue[tuple[Ticket, RequestBody]] = FairQueue()
        self._room = WaitingRoom(settings)  # for those, and for the ones that have stepped aside
        self._busy_since, self._turns_given = 0.0, 0  # since the queue was last empty or paused
        self.resize()

    @property
    def active(self) -> int:
        return len(self._places)

    @property
    def queued(self) -> int:
        return self._room.count

    def share_of(self, client: Client) -> Share:
        """For a request that has just arrived."""
        share = self._shares.get(client) or self._shares.setdefault(client, Share(client, self._clock))
        share.catch_up()
        return share

    def try_enter(self, ticket: Ticket, body: RequestBody) -> bool:
        if self._turns.items:
            first, share = self._turns.first()[0], ticket.share
            is_next = self._turns not in share.queues and share.counter <= first.share.counter
            if not is_next and monotonic() - first.arrived > OVERTAKING_SECONDS:
                return False
        return self._take_place(ticket, body)

    async def wait(self, ticket: Ticket, body: RequestBody) -> None:
        """Queues a request until it holds a place. `leave` must follow, whatever happens."""
        timeout, now = self._settings.first_token_timeout, monotonic()
        upstreams, arrived = self._upstreams, ticket.arrived
        if not self._turns or upstreams.is_paused or self._busy_since < upstreams.resumed_at:
            self._busy_since, self._turns_given = now, 0
        is_measured = self._turns_given >= max(MIN_TURNS, self.active)  # places come free in bursts
        pace = (now - self._busy_since) / self._turns_given if is_measured else 0
        if (wait := pace * (self._turns.ahead_of(ticket.share, arrived) + 1)) > timeout:
            raise too_late(wait, timeout, wait - timeout)
        if not self._room.enter(ticket, body.size):
            raise overloaded(QUEUE_FULL, pace)
        turn = ticket.turn = asyncio.get_running_loop().create_future()
        ticket.refund()
        self._turns.add((ticket, body), ticket.share, arrived)
        try:
            while not turn.done() and (left := upstreams.deadline(arrived) - monotonic()) > 0:
                await asyncio.wait([turn], timeout=min(left, timeout))
        finally:
            self._turns.discard((ticket, body))
        if not turn.done():
            raise overloaded(f"No engine had room within {timeout:g} s.", pace)
        if ticket.is_evicted:
            raise overloaded(QUEUE_FULL, pace)
        ticket.refund()  # it competes for an engine next, which charges it again

    def step_aside(self, ticket: Ticket, body: RequestBody) -> None:
        """A request that waits for prefill lends its place to others, if the queue has room for it."""
        if self._room.enter(ticket, body.size):
            self._give_up_place(ticket)

    def step_back(self, ticket: Ticket, body: RequestBody) -> bool:
        """Whether it holds a place again. If not, it has to `wait`."""
        self._room.leave(ticket)
        return ticket in self._places or self._take_place(ticket, body)

    def leave(self, ticket: Ticket) -> None:
        if self._room.count:
            self._room.leave(ticket)
        self._give_up_place(ticket)

    def resize(self) -> None:
        # With no engine at all, requests still pass, and learn at once whether one is expected.
        groups = self._upstreams.groups
        engines = groups.deployments.get(self._deployment, groups.others).generators
        self._capacity = self._settings.max_active * max(len(engines), 1)
        capacities = [engine.cache.capacity or inf for engine in engines] or [inf]
        self._kv_capacity = sum(capacities)
        self._longest_prompt = min(max(capacities), max(map(_context_length, engines), default=inf))
        self._let_in()

    def _take_place(self, ticket: Ticket, body: RequestBody) -> bool:
        places, kv_capacity = self._capacity, self._kv_capacity
        if ticket.is_shared:  # long answers must not hold everything against a newcomer
            if ticket.share.places:
                places, kv_capacity = places - places // SPARE, kv_capacity * (1 - 1 / SPARE)
            elif places < SPARE:  # too few to leave one idle
                places += 1
        if len(self._places) >= places:
            return False
        tokens = 0
        # No wait makes room for a prompt beyond every cache or context, and all others would wait behind it.
        if kv_capacity < inf and 0 < body.prompt.tokens <= self._longest_prompt:
            tokens = body.prompt.tokens - self._overlap.shared_tokens(body.prompt) + ANSWER_TOKENS
            # Each engine may have one request whatever its size, which is only an estimate.
            is_crowded = len(self._places) * self._settings.max_active >= self._capacity
            if is_crowded and self._kv_tokens + tokens > kv_capacity:
                return False
            self._overlap.add(body.prompt)
        self._places[ticket], body.kv_tokens = body, tokens
        self._kv_tokens += tokens
        ticket.share.places += 1
        return True

    def _give_up_place(self, ticket: Ticket) -> None:
        if body := self._places.pop(ticket, None):
            self._kv_tokens -= body.kv_tokens
            self._overlap.remove(body.prompt)
            ticket.share.places -= 1
        if self._turns.items:
            self._let_in()

    def _let_in(self) -> None:
        while self._turns.items:
            ticket, body = waiting = self._turns.first()
            if ticket.is_evicted:
                self._turns.discard(waiting)
                continue
            if not self._take_place(ticket, body):
                return
            self._turns.serve(waiting)
            self._room.leave(ticket)
            ticket.charge(ticket.prompt)
            ticket.turn.set_result(True)
            self._turns_given += 1


def _context_length(engine: Upstream) -> float:
    length = engine.listing.cards.get(engine.listing.base_model, {}).get("max_model_len")
    return length if type(length) is int else inf


def overloaded(reason: str, retry_after: float = 1) -> HttpError:
    return HttpError(429, f"{reason} Try again later.", b"retry-after: %d\r\n" % max(ceil(retry_after), 1))


def too_late(seconds: float, timeout: float, retry_after: float) -> HttpError:
    reason = f"The first token would take about {seconds:.0f} s, and the limit is {timeout:g} s."
    return overloaded(reason, retry_after)
