import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.connector.blocks import Geometry, Layer, plan_copies
from pdctl.connector.folder import TransferError

SIZE = 4


def geometry(blocks, *, interleaved=False):
    if interleaved:
        return Geometry(blocks, (Layer(0, 2 * SIZE, SIZE), Layer(SIZE, 2 * SIZE, SIZE)))
    return Geometry(blocks, (Layer(0, SIZE, SIZE), Layer(blocks * SIZE, SIZE, SIZE)))


@given(st.permutations(range(8)), st.permutations(range(12)), st.integers(0, 8), st.booleans())
def test_the_copies_move_exactly_the_blocks(sources, targets, count, interleaved):
    origin, goal = geometry(8, interleaved=interleaved), geometry(12)
    source, target, expected = bytes(range(1, origin.end + 1)), bytearray(goal.end), bytearray(goal.end)
    for copy in plan_copies(origin, sources[:count], goal, targets[:count]):
        target[copy.target : copy.target + copy.size] = source[copy.source : copy.source + copy.size]
    for ours, theirs in zip(goal.layers, origin.layers, strict=True):
        for block, into in zip(sources[:count], targets, strict=False):
            start = ours.start + into * ours.stride
            expected[start : start + SIZE] = source[theirs.start + block * theirs.stride :][:SIZE]
    assert target == expected


def test_neighbours_are_merged_even_when_they_run_downwards():
    copies = plan_copies(geometry(8), [5, 4, 3, 0], geometry(8), [2, 1, 0, 7])
    assert [copy.size for copy in copies] == [SIZE, 3 * SIZE] * 2


@pytest.mark.parametrize("blocks", [[8], [-1], ["1"], [1.0], [True], [], [1, 2]])
def test_blocks_outside_the_pool_are_refused(blocks):
    with pytest.raises(TransferError):
        plan_copies(geometry(8), blocks, geometry(8), [0])


def test_another_block_size_is_refused():
    with pytest.raises(TransferError, match="layout"):
        plan_copies(Geometry(8, (Layer(0, 8, 8),) * 2), [0], geometry(8), [0])
