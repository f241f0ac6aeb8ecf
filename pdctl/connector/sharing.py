"""The host's shared cache, in the scheduler: publish this engine's blocks, and find its peers'."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from .groups import NULL_BLOCK, Blocks, Group, Kind
from .index import OwnIndex, PeerIndexes
from .messages import Load, Run
from .transfers import Request, computes_all

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf", ".json")


@cache
def weights_stamp(folder: str) -> str:
    """Of a local model or adapter, as it was when first asked for. vLLM's hashes cover only its name.

    Without it, KV of the old weights would outlive a rolling restart, passed on from engine to engine.
    """
    files = [
        path for path in sorted(Path(folder).glob("*")) if path.suffix in _WEIGHT_SUFFIXES and path.exists()
    ]
    facts = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def can_share(groups: Sequence[Group]) -> bool:
    """A state changes in place, so a block of it is never complete."""
    kinds, sizes = {group.kind for group in groups}, {group.block_size for group in groups}
    return kinds <= {Kind.FULL, Kind.WINDOW} and len(sizes) == 1


@dataclass
class _Sequence:
    request: Request
    blocks: list[list[int]]  # by group
    published: int  # blocks before this one are listed already, or came from the prefix cache
    computed: int = 0  # tokens, once the running step has ended


@dataclass
class _Match:
    """What peers hold of a prompt, so that it can go on from block `end`."""

    end: int
    runs: list[Run] = field(default_factory=list)
    starts: dict[int, int] = field(default_factory=dict)  # by group, in the order of the runs


class SharedCache:
    """It counts on vLLM ending one step before it schedules the next, as it does on CPUs."""

    def __init__(self, folder: Path, groups: Sequence[Group], layout: str, index: OwnIndex | None) -> None:
        """An engine whose cache is private has no `index`, and only reads."""
        self._folder, self._layout, self._index = folder, layout, index
        self._block_size = groups[0].block_size
        # Full attention comes first, since one look at it rules out most.
        self._groups = dict(sorted(enumerate(groups), key=lambda item: item[1].kind is not Kind.FULL))
        self._sequences: dict[str, _Sequence] = {}
        self._running: list[_Sequence] = []
        self._cached_blocks: dict[str, int] = {}  # of requests that wait for their first blocks
        self._found: dict[str, _Match] = {}
        self._tried: set[str] = set()
        self._load_targets: list[int] = []

    def held_tokens(self, request: Request) -> int:
        """How much of a prompt some engine holds, this one included."""
        return self._longest_match(request, 0, skip=None).end * self._block_size

    def begin(self, request: Request, cached_tokens: int) -> None:
        """vLLM has looked a request up in its own prefix cache, and may now allocate its blocks."""
        self._cached_blocks[request.request_id] = cached_tokens // self._block_size
        self._found.pop(request.request_id, None)

    def find(self, request: Request) -> int:
        """How many tokens after those can be loaded. A request tries once, so a broken peer can't loop it."""
        if request.request_id in self._tried:
            return 0
        cached, skip = self._cached_blocks[request.request_id], self._index.path if self._index else None
        found = self._found[request.request_id] = self._longest_match(request, cached, skip)
        return (found.end - cached) * self._block_size

    def allocated(self, request: Request, blocks: Blocks, loaded_tokens: int) -> Load | None:
        """`loaded_tokens` will be copied in: by the returned load, or else under a lease."""
        name, lists = request.request_id, [list(group) for group in blocks]
        cached = self._cached_blocks.pop(name, None)
        if cached is None:  # it is back from its load
            self._sequences[name].blocks = lists
            return None
        self._sequences[name] = _Sequence(request, lists, published=cached)
        found = self._found.pop(name, None)
        if loaded_tokens:
            self._load_targets += [block for group in lists for block in group[cached:]]
        if not (found and loaded_tokens):
            return None
        self._tried.add(name)
        targets = [
            block for group, start in found.starts.items() for block in lists[group][start : found.end]
        ]
        return Load(name, found.runs, targets, is_leased=False)

    def step(self, spans: Mapping[str, tuple[int, int]], new_blocks: Mapping[str, Blocks]) -> None:
        """Before a step runs. `spans` has each request's tokens that are computed now, and after it."""
        for sequence in self._running:
            self._publish(sequence)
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
        self._cached_blocks.pop(name, None)
        self._found.pop(name, None)
        self._tried.discard(name)

    def _longest_match(self, request: Request, cached: int, skip: Path | None) -> _Match:
        """The furthest end for which every group has what it needs: all blocks, or a window's."""
        hashes = self._hashes(request)
        match = _Match(len(hashes))
        indexes = PeerIndexes(self._folder, self._layout, skip) if match.end > cached else None
        while indexes and match.end > cached:
            for number, group in self._groups.items():
                start = match.starts[number] = max(cached, group.first_needed(match.end))
                runs = indexes.locate([_key(request, each, number) for each in hashes[start : match.end]])
                match.runs += runs
                if (reached := start + sum(len(run.blocks[0]) for run in runs)) < match.end:
                    match = _Match(reached)
                    break
            else:
                return match
        return _Match(cached)

    def _publish(self, sequence: _Sequence) -> None:
        request = sequence.request
        complete = min(sequence.computed // self._block_size, len(request.block_hashes))
        if self._index and self._has_block_hashes(request):
            for position in range(sequence.published, complete):
                for number, group in self._groups.items():
                    block = sequence.blocks[number][position]
                    if group.kind is Kind.FULL or block != NULL_BLOCK:
                        self._index.publish(block, _key(request, request.block_hashes[position], number))
        sequence.published = max(sequence.published, complete)

    def _hashes(self, request: Request) -> Sequence[bytes]:
        """Of the blocks that need not be computed. The last token must be, for sampling."""
        if computes_all(request) or not self._has_block_hashes(request):
            return ()
        hashes: Sequence[bytes] = request.block_hashes[: (request.num_tokens - 1) // self._block_size]
        return hashes

    def _has_block_hashes(self, request: Request) -> bool:
        """vLLM can be set to hash in finer steps than blocks."""
        return bool(len(request.block_hashes) == request.num_tokens // self._block_size)


def _key(request: Request, block_hash: bytes, group: int) -> bytes:
    extra = weights_stamp(request.lora_request.lora_path) if request.lora_request else ""
    if group:
        extra += f"/{group}"
    return hashlib.sha256(block_hash + extra.encode()).digest() if extra else block_hash
