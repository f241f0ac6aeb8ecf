"""Leases and an index as released connectors wrote them. Each lists blocks 6, 2 and 3 of one pool."""

import fcntl
import json
import shutil
from pathlib import Path

import pytest

from pdctl.connector.index import PeerIndexes
from pdctl.connector.messages import Load
from tests.connector.test_protocol import BLOCK_BYTES, Pair, request

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path)
    (tmp_path / pair.pool.file).rename(tmp_path / f"{'a' * 32}.pool")
    yield pair
    pair.loader.close()


@pytest.mark.parametrize("version", ["version-1", "version-2", "version-2-staged"])
def test_a_stored_lease_is_loaded(pair, version):
    text = (STORED / f"{version}.lease").read_text()
    name = json.loads(text.splitlines()[0])["name"]
    (pair.folder / f"{name}.lease").write_text(text)
    wanted = request(handle={"do_remote_prefill": True, "lease": name})
    assert pair.load(wanted, pair.decode.claim(wanted, 0)).error is None
    assert list(pair.target.raw[: 3 * BLOCK_BYTES : BLOCK_BYTES]) == [7, 3, 4]


def test_a_stored_index_is_loaded(pair):
    with Path(shutil.copy(STORED / "version-1.index", pair.folder)).open("rb") as index:
        fcntl.flock(index, fcntl.LOCK_EX)  # as its living owner does
        runs = PeerIndexes(pair.folder, "layout").locate([b"x" * 32, b"y" * 32, b"z" * 32])
        pair.loader.start(Load("r", runs, [0, 1, 2], is_leased=False))
        assert [outcome.valid_blocks for outcome in pair.loader.collect(30)] == [3]
    assert list(pair.target.raw[: 3 * BLOCK_BYTES : BLOCK_BYTES]) == [7, 3, 4]
