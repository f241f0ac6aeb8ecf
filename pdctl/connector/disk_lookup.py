"""The disk cache in the scheduler: what it has of each prompt, and whether reading that beats computing it.

A thread looks for the files. The scheduler waits for it only briefly, and else asks again in its next step.
"""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from .block_files import BlockFiles
from .groups import NULL_BLOCK, Blocks, Group, Kind
from .index import group_key
from .messages import DiskRun, Save
from .salts import owner_of
from .transfers import Request

_WAIT_SECONDS = 0.02  # from a lookup's start. Most end within a millisecond, and this saves them a step.
_LOOKUP_SECONDS = 2.0  # after which a prompt goes on with what has been found
_PAUSE_SECONDS = 60.0  # without loads, after one that was slower than computing
_FEWEST_TIMED_TOKENS = 32  # of one request in a step; a smaller step says little about a prompt's cost
_OLDER_WEIGHT = 0.7


@dataclass
class Lookup:
    """The blocks of one prompt that every rank has on disk. To `PeerIndexes` it is one more table."""

    owner: str
    block_seconds: float
    began: float = field(default_factory=time.monotonic)
    task: "Future[None] | None" = None
    names: list[list[bytes]] = field(default_factory=list)  # for each block, by rank
    places: dict[bytes, int] = field(default_factory=dict)  # in `names`, by key

    def is_settled(self) -> bool:
        if not self.task or wait([self.task], max(0.0, self.began + _WAIT_SECONDS - time.monotonic())).done:
            return True
        return time.monotonic() > self.began + _LOOKUP_SECONDS

    def block_of(self, key: bytes) -> int | None:
        return self.places.get(key)

    def run(self, blocks: list[int]) -> DiskRun:
        by_rank = list(zip(*(self.names[block] for block in blocks), strict=True))
        return DiskRun(self.owner, by_rank, self.block_seconds)


class DiskCache:
    def __init__(self, ranks: Sequence[BlockFiles], groups: Sequence[Group]) -> None:
        self._ranks, self._block_size = ranks, groups[0].block_size
        self._is_full = [group.kind is Kind.FULL for group in groups]
        self._thread = ThreadPoolExecutor(1, "kv-lookup")
        self._lookups: dict[str, Lookup] = {}
        self._busy_since: float | None = None
        self._saves: deque[Save] = deque()
        self._paused_until = 0.0
        self._seconds, self._tokens = 0.01, 1.0  # of recent steps with a prompt; a guess until the first

    def look_up(self, request: Request, hashes: Sequence[bytes]) -> Lookup | None:
        """The request's one lookup, which the first call starts."""
        name, owner, now = request.request_id, owner_of(request.cache_salt), time.monotonic()
        if name not in self._lookups and owner and hashes:
            block_seconds = self._seconds / self._tokens * self._block_size / max(1, sum(self._is_full))
            lookup = self._lookups[name] = Lookup(owner, block_seconds)
            is_hung = now - (self._busy_since or now) > _LOOKUP_SECONDS
            if now >= self._paused_until and not is_hung:
                lookup.task = self._thread.submit(self._search, request, lookup, hashes)
        return self._lookups.get(name)

    def forget(self, request: Request) -> None:
        if (lookup := self._lookups.pop(request.request_id, None)) and lookup.task:
            lookup.task.cancel()

    def save(self, request: Request, blocks: Blocks, count: int, reused: int) -> None:
        """Have the first `count` blocks written, as far as they are missing, or else marked as used."""
        if owner := owner_of(request.cache_salt):
            self._queue(request, "computed", owner, request.block_hashes[:count], blocks, reused)

    def take_saves(self) -> list[Save]:
        return [self._saves.popleft() for _ in range(len(self._saves))]

    def time_step(self, tokens: Sequence[int], seconds: float) -> None:
        """`tokens` is by request."""
        if max(tokens, default=0) >= _FEWEST_TIMED_TOKENS:
            self._seconds = _OLDER_WEIGHT * self._seconds + seconds
            self._tokens = _OLDER_WEIGHT * self._tokens + sum(tokens)

    def pause(self) -> None:
        """The first load after the pause measures the disk again."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        for lookup in self._lookups.values():
            lookup.places = {}

    def _search(self, request: Request, lookup: Lookup, hashes: Sequence[bytes]) -> None:
        self._busy_since, count = time.monotonic(), 0
        for position, block_hash in enumerate(hashes):
            found = [self._find(lookup, group_key(block_hash, group)) for group in range(len(self._is_full))]
            if any(is_full and not is_found for is_full, is_found in zip(self._is_full, found, strict=True)):
                break
            count = position + 1 if any(found) else count
        if count:  # the request may wait for long, and what it is about to read must not be evicted meanwhile
            nowhere = [[NULL_BLOCK] * count] * len(self._is_full)
            self._queue(request, "found", lookup.owner, hashes[:count], nowhere, count)
        self._busy_since = None

    def _find(self, lookup: Lookup, key: bytes) -> bool:
        names = [files.name(lookup.owner, key) for files in self._ranks]
        if not all(files.has(lookup.owner, name) for files, name in zip(self._ranks, names, strict=True)):
            return False
        lookup.names.append(names)
        lookup.places[key] = len(lookup.names) - 1
        return True

    def _queue(
        self, request: Request, why: str, owner: str, hashes: Sequence[bytes], blocks: Blocks, reused: int
    ) -> None:
        topic, starts = f"{request.request_id} {why}", [group[: len(hashes)] for group in blocks]
        self._saves.append(
            Save(topic, owner, hashes, starts, self._is_full, reused, time.time(), request.arrival_time)
        )
