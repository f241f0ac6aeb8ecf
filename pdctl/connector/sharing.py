"""The host's shared cache, in the scheduler: publish this engine's blocks, and find peers' and the disk's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .disk_lookup import DiskCache, Lookup
from .groups import NULL_BLOCK, Blocks, Group, Kind
from .index import OwnIndex, PeerIndexes, group_key
from .messages import DiskRun, Load, Run
from .transfers import Request, computes_all


def can_share(groups: Sequence[Group]) -> bool:
    """A state changes in place, so a block of it is never complete."""
    kinds, sizes = {group.kind for group in groups}, {group.block_size for group in groups}
    return kinds <= {Kind.FULL, Kind.WINDOW} and len(sizes) == 1


@dataclass
class _Sequence:
    request: Request
    blocks: list[list[int]]  # by group
    published: int  # blocks before this one are listed already, or came from the prefix cache
    reused: int  # blocks that came from a cache, whether this engine's, a peer's or the disk's
    saved: int = 0  # blocks that have been handed to the disk cache
    computed: int = 0  # tokens, once the running step has ended
    is_stale: bool = False  # some of its KV is older than a reset


@dataclass
class _Match:
    """What peers and the disk hold of a prompt, so that it can go on from block `end`."""

    end: int
    runs: list[Run | DiskRun] = field(default_factory=list)
    starts: dict[int, int] = field(default_factory=dict)  # by group, in the order of the runs


class SharedCache:
    """It counts on vLLM ending one step before it schedules the next, as it does on CPUs."""

    def __init__(
        self,
        folder: Path,
        groups: Sequence[Group],
        fingerprint: str,
        index: OwnIndex | None,
        may_publish: Callable[[Request], bool],
        disk: DiskCache | None = None,
    ) -> None:
        """An engine whose cache is private only reads its peers'. It has an `index` only for a `disk`."""
        self.disk = disk
        self._folder, self._fingerprint, self._index = folder, fingerprint, index
        self._may_publish = may_publish
        self._block_size = groups[0].block_size
        self._groups = dict(enumerate(groups))
        self._sequences: dict[str, _Sequence] = {}
        self._running: list[_Sequence] = []
        self._cached_blocks: dict[str, int] = {}  # of requests that wait for their first blocks
        self._found: dict[str, _Match] = {}
        self._tried: set[str] = set()
        self._load_targets: list[int] = []

    def look_on_disk(self, request: Request) -> Lookup | None:
        """The first call starts the search, so an early one saves waiting."""
        return self.disk.look_up(request, self._hashes(request)) if self.disk else None

    def held_tokens(self, request: Request) -> int | None:
        """How much of a prompt the disk or some engine holds, this one included. None: ask again later."""
        match = self._longest_match(request, 0, skip=None)
        return match.end * self._block_size if match else None

    def begin(self, request: Request, cached_tokens: int) -> None:
        """vLLM has looked a request up in its own prefix cache, and may now allocate its blocks."""
        self._cached_blocks[request.request_id] = cached_tokens // self._block_size
        self._found.pop(request.request_id, None)

    def find(self, request: Request) -> int | None:
        """How many tokens after those can be loaded. None: ask again later.

        A request tries once, so a broken peer or disk can't loop it.
        """
        if request.request_id in self._tried:
            return 0
        cached, skip = self._cached_blocks[request.request_id], self._index.path if self._index else None
        if not (found := self._longest_match(request, cached, skip)):
            return None
        self._found[request.request_id] = found
        return (found.end - cached) * self._block_size

    def allocated(self, request: Request, blocks: Blocks, loaded_tokens: int) -> Load | None:
        """`loaded_tokens` will be copied in: by the returned load, or else under a lease."""
        name, lists = request.request_id, [list(group) for group in blocks]
        cached = self._cached_blocks.pop(name, None)
        if cached is None:  # it is back from its load
            self._sequences[name].blocks = lists
            return None
        found = self._found.pop(name, None)
        self._sequences[name] = _Sequence(
            request, lists, published=cached, reused=found.end if found else cached
        )
        if loaded_tokens:
            self._load_targets += [block for group in lists for block in group[cached:]]
        if not (found and loaded_tokens):
            return None
        self._tried.add(name)
        targets = [
            block for group, start in found.starts.items() for block in lists[group][start : found.end]
        ]
        return Load(name, found.runs, targets, is_leased=False, tokens=loaded_tokens)

    def step(self, spans: Mapping[str, tuple[int, int]], new_blocks: Mapping[str, Blocks]) -> None:
        """Before a step runs. `spans` has each request's tokens that are computed now, and after it."""
        for sequence in self._running:
            self._publish(sequence)
            if self.disk and sequence.saved < sequence.request.num_prompt_tokens // self._block_size:
                self._save(sequence)  # an answer's blocks wait for its end, which spares the streams
        written, self._load_targets, self._running = self._load_targets, [], []
        for name, (before, after) in spans.items():
            sequence = self._sequences[name]
            for number, gained in enumerate(new_blocks.get(name, ())):
                sequence.blocks[number] += gained
            sequence.computed = after
            for blocks in sequence.blocks:
                written += blocks[before // self._block_size :]
            self._running.append(sequence)
        if self._index:
            self._index.withdraw(written)

    def finished(self, request: Request) -> None:
        """An engine that falls idle schedules nothing more, so this can't wait for the next step."""
        name = request.request_id
        if (sequence := self._sequences.pop(name, None)) and any(each is sequence for each in self._running):
            self._publish(sequence)
        if sequence:
            self._save(sequence)
        if self.disk:
            self.disk.forget(request)
        self._cached_blocks.pop(name, None)
        self._found.pop(name, None)
        self._tried.discard(name)

    def reset(self) -> None:
        """Withdraw every block, and keep back those of the requests that have begun.

        The weights may have changed under the same fingerprint, so the disk is not used again.
        """
        self.disk = None
        for sequence in self._sequences.values():
            sequence.is_stale = True
        if self._index:
            self._index.withdraw_all()

    def _longest_match(self, request: Request, cached: int, skip: Path | None) -> _Match | None:
        """The furthest end for which every group has what it needs: all blocks, or a window's.

        None while the disk is still being searched.
        """
        hashes = self._hashes(request)
        end = len(hashes)
        if end <= cached:
            return _Match(cached)
        if (on_disk := self.look_on_disk(request)) and not on_disk.is_settled():
            return None
        indexes = PeerIndexes(self._folder, self._fingerprint, skip, on_disk)

        def locate(number: int, end: int) -> tuple[int, list[Run | DiskRun]]:
            start = max(cached, self._groups[number].first_needed(end))
            return start, indexes.locate(
                group_key(hashes[position], number) for position in range(start, end)
            )

        def reach(kind: Kind, end: int) -> int:
            found = (locate(number, end) for number, group in self._groups.items() if group.kind is kind)
            return min(
                (start + sum(len(run.blocks[0]) for run in runs) for start, runs in found), default=end
            )

        # Full attention has every shorter start too, so it is not asked again while the windows move back.
        end = reach(Kind.FULL, end)
        while (reached := reach(Kind.WINDOW, end)) < end:
            end = reached
        match = _Match(end)
        for number in self._groups:
            match.starts[number], runs = locate(number, end)
            match.runs += runs
        return match

    def _publish(self, sequence: _Sequence) -> None:
        request = sequence.request
        # Rejected drafts count as computed. The first of them lies where the newest token will be.
        valid = min(sequence.computed, request.num_tokens - 1)
        complete = min(valid // self._block_size, len(request.block_hashes))
        if complete <= sequence.published or sequence.is_stale:
            return
        if self._index and self._has_block_hashes(request) and self._may_publish(request):
            for position in range(sequence.published, complete):
                for number, group in self._groups.items():
                    block = sequence.blocks[number][position]
                    if group.kind is Kind.FULL or block != NULL_BLOCK:
                        self._index.publish(block, group_key(request.block_hashes[position], number))
        sequence.published = complete

    def _save(self, sequence: _Sequence) -> None:
        request, is_due = sequence.request, sequence.saved < sequence.published and not sequence.is_stale
        if self.disk and is_due and self._has_block_hashes(request) and self._may_publish(request):
            self.disk.save(request, sequence.blocks, sequence.published, sequence.reused)
        sequence.saved = sequence.published

    def _hashes(self, request: Request) -> Sequence[bytes]:
        """Of the blocks that need not be computed. The last token must be, for sampling."""
        if computes_all(request) or not self._has_block_hashes(request):
            return ()
        hashes: Sequence[bytes] = request.block_hashes[: (request.num_tokens - 1) // self._block_size]
        return hashes

    def _has_block_hashes(self, request: Request) -> bool:
        """vLLM can be set to hash in finer steps than blocks."""
        return bool(len(request.block_hashes) == request.num_tokens // self._block_size)
