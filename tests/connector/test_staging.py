"""The staging file's protocol on real files, without vLLM. test_on_scheduler.py has the copies too."""

import pytest

from pdctl.connector.folder import TransferError
from pdctl.connector.groups import Group
from pdctl.connector.pool import OwnPool
from pdctl.connector.staging import Stager
from pdctl.connector.transfers import Transfers
from tests.connector.test_protocol import GEOMETRY, request
from tests.deployment import wait_for

GROUPS, FILE_BLOCKS = [Group(4)], 4  # room for one prompt of three blocks


class Pair:
    def __init__(self, folder, lease_seconds):
        self.pools = [OwnPool(folder, GEOMETRY, GEOMETRY.end) for _ in range(2)]
        for pool in self.pools:
            pool.publish()
        names = [pool.name for pool in self.pools]
        self.prefill = Transfers(folder, GROUPS, lease_seconds, "layout", names, FILE_BLOCKS)
        self.decode = Transfers(folder, GROUPS, 60, "layout", [])
        self.copies = []
        self.ranks = [
            Stager(folder, rank, FILE_BLOCKS, lambda *copy: self.copies.append(copy)) for rank in (0, 1)
        ]

    def grant(self, name, ranks=(0, 1)):
        """Returns decode's request."""
        handle = self.prefill.grant(request(handle={"do_remote_decode": True}, request_id=name), [[6, 2, 3]])
        self.holds = self.prefill.take_work().holds
        for rank in ranks:
            self.ranks[rank].hold(self.holds)
        return request(handle=handle, request_id=name)

    def released(self, rank=0):
        return wait_for(self.ranks[rank].release, what="a release")


@pytest.fixture
def start(tmp_path):
    pairs = []
    yield lambda lease_seconds=600: pairs.append(Pair(tmp_path, lease_seconds)) or pairs[-1]
    for rank in pairs[0].ranks:
        rank.close()


def test_decode_waits_for_every_rank_and_reads_where_each_put_the_blocks(start):
    pair = start()
    pair.ranks[1]._free.remove(1)
    wanted = pair.grant("a", ranks=[0])
    assert (pair.released(0), pair.decode.claim(wanted, 4)) == ({"a"}, None)
    pair.ranks[1].hold(pair.holds)
    assert (pair.released(1), pair.decode.claim(wanted, 4)) == ({"a"}, 5)
    pair.decode.load(wanted, [[7, 8, 9]], 5)
    (load,) = pair.decode.take_work().loads
    assert pair.copies == [([6, 2, 3], [0, 1, 2]), ([6, 2, 3], [0, 2, 3])]
    assert (load.runs[0].blocks, load.target_blocks) == ([[1, 2], [2, 3]], [8, 9])


def test_a_prompt_keeps_its_device_blocks_until_the_file_has_room(start):
    pair = start()
    first, second, third = (pair.grant(name, ranks=[0]) for name in "abc")
    assert pair.released() == {"a"}
    pair.decode.forget(third)
    assert (pair.released(), len(pair.copies)) == ({"c"}, 1), "one that left is freed, and never copied"
    pair.decode.forget(first)
    assert (pair.released(), len(pair.copies)) == ({"b"}, 2)
    assert pair.decode.claim(second, 9) == 0, "with nothing to load, decode does not wait for rank 1"


def test_an_idle_prefill_still_ends_an_unread_lease(start, tmp_path):
    wanted = start(lease_seconds=0.05).grant("a")
    wait_for(lambda: not (tmp_path / f"{wanted.kv_transfer_params['lease']}.lease").exists())


def test_decode_stops_waiting_for_a_prefill_that_is_gone(start):
    pair = start()
    wanted = pair.grant("a", ranks=[])
    assert pair.decode.claim(wanted, 0) is None
    pair.pools[0].delete()
    with pytest.raises(TransferError, match="has stopped"):
        pair.decode.claim(wanted, 0)
    assert pair.decode.claim(wanted, 0) == 0


def test_a_half_written_line_is_not_read(start, tmp_path):
    pair = start()
    wanted = pair.grant("a", ranks=[0])
    pair.released()
    with next(tmp_path.glob("*.lease")).open("a") as lease:
        lease.write('{"rank": 1, "blocks": [[0, 1')
    assert pair.decode.claim(wanted, 0) is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_copy_that_fails_stops_the_engine_and_is_never_offered(start):
    pair = start()
    pair.copies = None
    wanted = pair.grant("a")
    with pytest.raises(RuntimeError, match="staging file failed"):
        pair.released()
    assert pair.decode.claim(wanted, 0) is None
