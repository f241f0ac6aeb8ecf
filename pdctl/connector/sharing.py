"""The scheduler's side of the host's shared cache: publish this engine's blocks, and find its peers'."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .index import BlockRun, OwnIndex, locate
from .loader import SharedLoad
from .transfers import SKIP_FLAGS, Request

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


@dataclass
class _Sequence:
    request: Request
    blocks: list[int]
    published: int  # blocks before this one are listed already, or came from the prefix cache
    computed: int = 0  # tokens, once the running step has ended


class SharedCache:
    """It counts on vLLM ending one step before it schedules the next, as it does on CPUs."""

    def __init__(self, folder: Path, block_size: int, layout: str, index: OwnIndex | None) -> None:
        """An engine whose cache is private has no `index`, and only reads."""
        self._folder, self._block_size, self._layout, self._index = folder, block_size, layout, index
        self._sequences: dict[str, _Sequence] = {}
        self._running: list[_Sequence] = []
        self._cached_blocks: dict[str, int] = {}  # of requests that wait for their first blocks
        self._found: dict[str, list[BlockRun]] = {}
        self._tried: set[str] = set()
        self._load_targets: list[int] = []

    def held_tokens(self, request: Request) -> int:
        """How much of a prompt some engine holds, this one included."""
        return self._tokens(locate(self._folder, self._layout, self._hashes(request)))

    def begin(self, request: Request, cached_tokens: int) -> None:
        """vLLM has looked a request up in its own prefix cache, and may now allocate its blocks."""
        self._cached_blocks[request.request_id] = cached_tokens // self._block_size
        self._found.pop(request.request_id, None)

    def find(self, request: Request) -> int:
        """How many tokens after those can be loaded. A request tries once, so a broken peer can't loop it."""
        wanted = self._hashes(request)[self._cached_blocks[request.request_id] :]
        if not wanted or request.request_id in self._tried:
            return 0
        skip = self._index.path if self._index else None
        found = self._found[request.request_id] = locate(self._folder, self._layout, wanted, skip)
        return self._tokens(found)

    def allocated(self, request: Request, blocks: Sequence[int], loaded_tokens: int) -> SharedLoad | None:
        """`loaded_tokens` will be copied in: by the returned load, or else under a lease."""
        name = request.request_id
        cached = self._cached_blocks.pop(name, None)
        if cached is None:  # it is back from its load
            self._sequences[name].blocks = list(blocks)
            return None
        self._sequences[name] = _Sequence(request, list(blocks), published=cached)
        found = self._found.pop(name, None)
        if loaded_tokens:
            self._load_targets += blocks[cached:]
        if not (found and loaded_tokens):
            return None
        self._tried.add(name)
        return SharedLoad(name, found, blocks[cached : cached + self._tokens(found) // self._block_size])

    def step(self, spans: Mapping[str, tuple[int, int]], new_blocks: Mapping[str, Iterable[int]]) -> None:
        """Before a step runs. `spans` has each request's tokens that are computed now, and after it."""
        for sequence in self._running:
            self._publish(sequence)
        written, self._load_targets, self._running = self._load_targets, [], []
        for name, (before, after) in spans.items():
            sequence = self._sequences[name]
            sequence.blocks += new_blocks.get(name, ())
            sequence.computed = after
            written += sequence.blocks[before // self._block_size :]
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

    def _publish(self, sequence: _Sequence) -> None:
        hashes = sequence.request.block_hashes
        complete = min(sequence.computed // self._block_size, len(hashes))
        if self._index and self._has_block_hashes(sequence.request):
            for position in range(sequence.published, complete):
                self._index.publish(sequence.blocks[position], _key(sequence.request, hashes[position]))
        sequence.published = max(sequence.published, complete)

    def _hashes(self, request: Request) -> Sequence[bytes]:
        """Of the blocks that need not be computed. The last token must be, for sampling."""
        if any(getattr(request, flag, 0) for flag in SKIP_FLAGS) or not self._has_block_hashes(request):
            return ()
        wanted = request.block_hashes[: (request.num_tokens - 1) // self._block_size]
        return [_key(request, block_hash) for block_hash in wanted]

    def _has_block_hashes(self, request: Request) -> bool:
        """vLLM can be set to hash in finer steps than blocks."""
        return bool(len(request.block_hashes) == request.num_tokens // self._block_size)

    def _tokens(self, runs: Iterable[BlockRun]) -> int:
        return sum(len(run.blocks) for run in runs) * self._block_size


def _key(request: Request, block_hash: bytes) -> bytes:
    if adapter := request.lora_request:
        return hashlib.sha256(block_hash + weights_stamp(adapter.lora_path).encode()).digest()
    return block_hash
