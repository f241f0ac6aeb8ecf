"""Sharing by work: of the clients that wait, the one that has had least goes next.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models" (2024).
"""

import asyncio
from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Any, Generic, TypeVar

from pdctl.proxy.routing.clients import Client

# Against a prompt token that has to be computed.
CACHED_COST = 0.1
ANSWER_COST = 2

Item = TypeVar("Item")
_serials = count()  # equals go in order of arrival


class Heap(Generic[Item]):
    """Items whose priorities change. An outdated entry stays in the heap until it comes to the top."""

    def __init__(self) -> None:
        self._entries: dict[Item, tuple[float, int, Item]] = {}
        self._heap: list[tuple[float, int, Item]] = []

    def set(self, item: Item, priority: float) -> None:
        entry = self._entries[item] = priority, next(_serials), item
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = list(self._entries.values())
            heapify(self._heap)

    def remove(self, item: Item) -> None:
        del self._entries[item]

    def lowest(self) -> Item:
        heap = self._heap
        while self._entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][2]


class VirtualClock:
    """The counter up to which one deployment has served its clients."""

    def __init__(self) -> None:
        self.now = 0.0
        self.queues: set[FairQueue[Any]] = set()  # those in which anyone waits


class Share:
    """What one client has had of one deployment."""

    __slots__ = ("client", "clock", "counter", "places", "queues")

    def __init__(self, client: Client, clock: VirtualClock) -> None:
        self.client, self.clock = client, clock
        self.counter = 0.0  # its work, divided by its weight
        self.places = 0
        self.queues: set[FairQueue[Any]] = set()  # those in which it waits

    def catch_up(self) -> None:
        """When a request arrives. Idleness earns no credit, and use of an idle machine leaves no debt."""
        clock = self.clock
        if not clock.queues:
            self.counter = clock.now = self.counter if self.counter > clock.now else clock.now
        elif not self.queues:
            self.counter = max(self.counter, min(clock.now, *(each.lowest_counter for each in clock.queues)))


class Ticket:
    """One request's claim on its client's share."""

    __slots__ = (
        "_charged",
        "answer",
        "arrived",
        "is_evicted",
        "is_shared",
        "prompt",
        "share",
        "turn",
        "uncached",
    )

    turn: "asyncio.Future[bool]"  # of its current wait: whether it may go on

    def __init__(self, share: Share, arrived: float, prompt: int, answer: int, is_shared: bool) -> None:
        self.share, self.arrived = share, arrived
        self.prompt, self.answer = prompt, answer  # in tokens: estimates, until it ends
        self.uncached = prompt
        self.is_shared = is_shared  # there are other clients, even if none is here now
        self.is_evicted = False
        self._charged = 0.0

    def charge(self, uncached: int, part: float = 1) -> None:
        """Replaces any earlier charge. It comes before the work, or a flood would all start for free."""
        self.uncached, share = uncached, self.share
        cached = self.prompt - uncached if uncached < self.prompt else 0
        work = uncached + CACHED_COST * cached + ANSWER_COST * self.answer
        charge = part * work / share.client.limits.weight
        share.counter += charge - self._charged
        self._charged = charge
        for queue in share.queues:
            queue.reorder(share)

    def refund(self) -> None:
        self.charge(self.uncached, 0)


class _Lane(Generic[Item]):
    """One client's waiting items, in order."""

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.entries: list[tuple[float, int, Item]] = []
        self.size = 0


class FairQueue(Generic[Item]):
    """The client with the lowest counter goes first, and of its items the one with the lowest rank."""

    def __init__(self) -> None:
        self.items: dict[Item, tuple[Share, int, tuple[float, int, Item]]] = {}
        self._lanes: dict[Share, _Lane[Item]] = {}
        self._order: Heap[Share] = Heap()
        self.size = 0  # of all its items
        self._weight = 0.0

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    @property
    def lowest_counter(self) -> float:
        return self._order.lowest().counter if self.items else inf

    def first(self) -> Item:
        return self._lanes[self._order.lowest()].entries[0][2]

    def add(self, item: Item, share: Share, rank: float, size: int = 1) -> None:
        if (lane := self._lanes.get(share)) is None:
            lane = self._lanes[share] = _Lane(share.client.limits.weight)
            self._weight += lane.weight
            self.reorder(share)
            share.queues.add(self)
            share.clock.queues.add(self)
        insort(lane.entries, entry := (rank, next(_serials), item))
        self.items[item] = share, size, entry
        lane.size += size
        self.size += size

    def serve(self, item: Item) -> None:
        """Takes it out because its turn has come. Charge it afterwards."""
        share = self.items[item][0]
        share.clock.now = max(share.clock.now, share.counter)
        self.discard(item)

    def discard(self, item: Item) -> None:
        if item not in self.items:
            return
        share, size, entry = self.items.pop(item)
        lane = self._lanes[share]
        del lane.entries[bisect_left(lane.entries, entry[:2])]
        lane.size -= size
        self.size -= size
        if not lane.entries:
            del self._lanes[share]
            self._weight -= lane.weight
            self._order.remove(share)
            share.queues.remove(self)
        if not self.items:
            share.clock.queues.discard(self)

    def reorder(self, share: Share) -> None:
        self._order.set(share, share.counter)

    def ahead_of(self, share: Share | None, rank: float, size: int = 1) -> float:
        """About the size of what would go before a new item: its client's own, and the others' share."""
        if share is None or (lane := self._lanes.get(share)) is None:
            return 0
        position, length = bisect_left(lane.entries, (rank, inf)), len(lane.entries)
        own = lane.size if position == length else position * min(size, lane.size / length)
        return own + min(self.size - lane.size, own * (self._weight / lane.weight - 1))
