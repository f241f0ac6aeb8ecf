"""The shared cache on real files and mappings, between small models of vLLM's scheduler."""

import ctypes
import hashlib
import os
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from pdctl.connector import memory
from pdctl.connector.blocks import Geometry, Layer
from pdctl.connector.groups import Group
from pdctl.connector.index import OwnIndex
from pdctl.connector.loader import Loader
from pdctl.connector.pool import CACHE, OwnPool, free_dead_pools
from pdctl.connector.sharing import SharedCache

BLOCK, BLOCKS, BYTES, LAYERS = 4, 6, 32, 2
GEOMETRY = Geometry(BLOCKS, tuple(Layer(n * BLOCKS * BYTES, BYTES, BYTES) for n in range(LAYERS)))


def request(tokens, salt="", **fields):
    fields = {"lora_request": None, **fields}
    ends = range(BLOCK, len(tokens) + 1, BLOCK)
    hashes = [hashlib.sha256(repr((salt, tokens[:end])).encode()).digest() for end in ends]
    return SimpleNamespace(
        request_id=os.urandom(8).hex(), num_tokens=len(tokens), block_hashes=hashes, **fields
    )


class Engine:
    """It serves one request at a time. A whole block's right KV is its hash, in every layer."""

    def __init__(self, folder, layout="layout"):
        self.pool = OwnPool(folder, GEOMETRY, GEOMETRY.end, CACHE)
        self.pool.publish()
        self.geometry = GEOMETRY.shifted(self.pool.address)
        self.index = OwnIndex(folder, layout, [self.pool.file], BLOCKS)
        self.shared = SharedCache(folder, [Group(BLOCK)], layout, self.index, lambda _: True)
        self.loader = Loader(folder, 0, self.geometry, takes_leases=False)
        self.free, self.cached, self.counts = list(range(BLOCKS)), {}, Counter()

    def die(self):
        self.loader.close()
        for descriptor in (self.pool._descriptor, self.index._descriptor):
            os.close(descriptor)
        memory.unmap(self.pool._base, self.pool._size)

    def allocate(self, count):
        taken, self.free = self.free[:count], self.free[count:]
        self.cached = {key: block for key, block in self.cached.items() if block not in taken}
        return taken

    def addresses(self, block):
        return [layer.start + block * BYTES for layer in self.geometry.layers]

    def serve(self, wanted, step_tokens=6):
        """Yields wherever another process could get in between."""
        name, hashes, blocks = wanted.request_id, wanted.block_hashes, []
        while len(blocks) < (wanted.num_tokens - 1) // BLOCK and hashes[len(blocks)] in self.cached:
            blocks.append(self.cached[hashes[len(blocks)]])
            self.free.remove(blocks[-1])
        computed = len(blocks) * BLOCK
        self.shared.begin(wanted, computed)
        loadable = self.shared.find(wanted)
        blocks += self.allocate(loadable // BLOCK)
        try:
            if load := self.shared.allocated(wanted, [blocks], loadable):
                self.shared.step({}, {})
                yield
                outcome = self.loader._load(load)
                computed += outcome.valid_blocks * BLOCK
                self.counts.update(loaded=outcome.valid_blocks * BLOCK, discards=bool(outcome.error))
                self.shared.allocated(wanted, [blocks], 0)
            for block, expected in zip(blocks[: computed // BLOCK], hashes, strict=False):
                assert [ctypes.string_at(at, BYTES) for at in self.addresses(block)] == [expected] * LAYERS
            while computed < wanted.num_tokens:
                after = min(wanted.num_tokens, computed + step_tokens)
                gained = self.allocate(max(0, -(-after // BLOCK) - len(blocks)))
                blocks += gained
                self.shared.step({name: (computed, after)}, {name: [gained]})
                for position in range(computed // BLOCK, -(-after // BLOCK)):
                    for address in self.addresses(blocks[position]):
                        is_whole = position < after // BLOCK
                        ctypes.memmove(address, hashes[position] if is_whole else b"?" * BYTES, BYTES)
                        yield
                self.counts["computed"] += after - computed
                computed = after
                self.cached |= dict(zip(hashes[: computed // BLOCK], blocks, strict=False))
            self.shared.finished(wanted)
        finally:
            self.free += reversed(blocks)

    def run(self, wanted):
        """The tokens that it loaded and computed."""
        self.counts.clear()
        list(self.serve(wanted))
        return self.counts["loaded"], self.counts["computed"]


@pytest.fixture
def start(tmp_path):
    engines = []
    yield lambda **options: engines.append(Engine(tmp_path, **options)) or engines[-1]
    for engine in engines:
        engine.loader.close()


HISTORY = list(range(17))


@pytest.mark.parametrize(
    ("wanted", "loaded"),
    [
        (request([*HISTORY, 50, 51]), 16),
        (request(HISTORY[:16]), 12),
        (request([*HISTORY[:9], 99, *HISTORY[10:]]), 8),
        (request(HISTORY, salt="another"), 0),
        (request(HISTORY, skip_reading_prefix_cache=True), 0),
    ],
    ids=["next turn", "the last token is computed", "edited", "another salt", "prompt logprobs"],
)
def test_an_engine_loads_just_the_blocks_with_the_same_content(start, wanted, loaded):
    start().run(request(HISTORY))
    assert start().run(wanted) == (loaded, wanted.num_tokens - loaded)


def test_a_reset_withdraws_all_blocks_and_those_of_a_running_request(start):
    holder = start()
    running = holder.serve(request(HISTORY))
    for _ in range(10):  # into its third step, with three blocks listed
        next(running)
    holder.shared.reset()
    list(running)
    assert not any(holder.index.path.read_bytes()[4096:])
    holder.run(request([7] * 9))
    assert start().run(request([7] * 9)) == (8, 1)


def test_another_layout_is_never_read(start):
    start(layout="float16").run(request(HISTORY))
    assert start().run(request(HISTORY)) == (0, 17)


def test_a_prompt_is_gathered_from_several_peers(start):
    first, second = start(), start()
    first.run(request(HISTORY[:9]))
    second.run(request(HISTORY))
    second.index.withdraw(second.cached[key] for key in request(HISTORY).block_hashes[:2])
    assert start().run(request(HISTORY)) == (16, 1)


def test_a_copy_that_raced_with_an_eviction_keeps_only_what_came_before_it(start):
    holder, reader = start(), start()
    holder.run(request(HISTORY))
    reading = reader.serve(request(HISTORY))
    next(reading)
    holder.run(request([7] * 11))  # takes the unused block, and then the history's last two
    list(reading)
    assert reader.counts == {"loaded": 12, "discards": 1, "computed": 5}


def test_a_dead_engines_files_are_neither_read_nor_kept(start, tmp_path):
    holder = start()
    holder.run(request(HISTORY))
    holder.die()
    free_dead_pools(tmp_path, 0)
    assert list(tmp_path.iterdir()) == [] and start().run(request(HISTORY)) == (0, 17)


def test_no_engine_ever_uses_wrong_kv_under_evictions_and_deaths(tmp_path, monkeypatch):
    chance, totals, serving, copying = random.Random(0), Counter(), {}, set()
    engines = [Engine(tmp_path) for _ in range(3)]

    def disturb():
        seat = chance.choice([seat for seat in range(3) if seat not in copying])
        if chance.random() < 0.003:
            totals.update(engines[seat].counts, deaths=1)
            serving.pop(seat, None)
            engines[seat].die()
            engines[seat] = Engine(tmp_path)
            return
        if seat not in serving:
            tokens = [n * chance.choice([1] * 20 + [2]) for n in range(chance.randint(2, BLOCK * BLOCKS))]
            serving[seat] = engines[seat].serve(request(tokens, salt=chance.choice("aab")))
        copying.add(seat)
        if next(serving[seat], "ended") == "ended":
            del serving[seat]
        copying.remove(seat)

    def copy_slowly(copies):
        for target, source, size in copies:
            for offset in range(0, size, BYTES):
                for _ in range(chance.choice([0, 0, 12]) if len(copying) < 2 else 0):
                    disturb()
                ctypes.memmove(target + offset, source + offset, BYTES)

    monkeypatch.setattr(memory, "copy", copy_slowly)
    for _ in range(12_000):
        disturb()
    for engine in engines:
        totals.update(engine.counts)
        engine.die()
    assert totals["loaded"] > 2000 and totals["discards"] > 100 and totals["deaths"] > 20, totals
