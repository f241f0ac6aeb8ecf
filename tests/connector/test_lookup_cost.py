"""A lookup in the shared index grows with its size and no faster. Work is counted, and not timed."""

import hashlib
import random
import sys
from types import SimpleNamespace

import pytest

from pdctl.connector.groups import Group, Kind
from pdctl.connector.index import OwnIndex, PeerIndexes
from pdctl.connector.sharing import SharedCache

POOL = f"{'a' * 32}.pool"


def work_of(function):
    """Its result, and the lines that it ran plus the records that a search of bytes may have passed."""
    work = 0

    def trace(frame, event, argument):
        nonlocal work
        work += 1
        if event == "c_call" and argument.__name__ in ("find", "rfind", "index", "rindex"):
            work += len(argument.__self__) // 32
        return trace

    tracer, profiler = sys.gettrace(), sys.getprofile()
    sys.settrace(trace)
    sys.setprofile(trace)
    try:
        return function(), work
    finally:
        sys.settrace(tracer)
        sys.setprofile(profiler)


def full_caches(folder, blocks, order):
    """Two peers. Returns the hashes of a prompt that takes a tenth of one cache."""
    folder.mkdir()
    (folder / POOL).touch()
    indexes = [OwnIndex(folder, "f", [POOL], blocks) for _ in range(2)]
    places = list(range(blocks))[:: -1 if order == "reversed" else 1]
    if order == "scattered":
        random.Random(0).shuffle(places)
    hashes = [hashlib.sha256(b"%d" % number).digest() for number in range(blocks)]
    for number, (place, block_hash) in enumerate(zip(places, hashes, strict=True)):
        holder = number % 2 if order == "in turn" else 0
        indexes[holder].publish(place, block_hash)
        indexes[1 - holder].publish(place, block_hash[::-1])
    return hashes[: blocks // 10], places[: blocks // 10]


@pytest.mark.parametrize("order", ["in a row", "reversed", "scattered", "in turn"])
def test_ten_times_the_blocks_cost_ten_times_the_work(tmp_path, order):
    def cost(blocks):
        folder = tmp_path / str(blocks)
        hashes, places = full_caches(folder, blocks, order)
        runs, work = work_of(lambda: PeerIndexes(folder, "f").locate(hashes))
        assert [block for run in runs for block in run.blocks[0]] == places
        return work

    assert cost(4000) < 12 * cost(400)


def test_so_does_a_model_whose_windows_the_peers_have_lost(tmp_path):
    def cost(blocks):
        folder = tmp_path / str(blocks)
        hashes, _ = full_caches(folder, blocks, "in a row")
        shared = SharedCache(folder, [Group(4), Group(4, Kind.WINDOW, 8)], "f", None, lambda _: True)
        request = SimpleNamespace(block_hashes=hashes, num_tokens=4 * len(hashes) + 1)
        tokens, work = work_of(lambda: shared.held_tokens(request))
        assert tokens == 0
        return work

    assert cost(4000) < 12 * cost(400)
