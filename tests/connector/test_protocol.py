"""Prefill's and decode's sides together, on real files and mappings, without vLLM."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import threading
from array import array
from types import SimpleNamespace

import pytest

from pdctl.connector import loader as loader_module
from pdctl.connector import memory
from pdctl.connector.blocks import Geometry, Layer
from pdctl.connector.folder import TransferError, ensure_private
from pdctl.connector.groups import Group
from pdctl.connector.holder import Holder
from pdctl.connector.index import PeerIndexes
from pdctl.connector.lending import read_teams
from pdctl.connector.loader import Loader
from pdctl.connector.pool import OwnPool, PeerPool, create_locked, free_dead_pools
from pdctl.connector.threads import rank_cpus
from pdctl.connector.transfers import SKIP_FLAGS, Transfers

GROUPS, BLOCK_BYTES = [Group(4)], 16
GEOMETRY = Geometry(8, (Layer(0, BLOCK_BYTES, BLOCK_BYTES),))
PROMPT = list(range(10))


def request(prompt=PROMPT, handle=None, **fields):
    defaults = {"request_id": "r", "lora_request": None, "mm_features": [], "prompt_embeds": None}
    defaults["cache_salt"] = None
    return SimpleNamespace(prompt_token_ids=prompt, kv_transfer_params=handle, **{**defaults, **fields})


class Pair:
    def __init__(self, folder, lease_seconds=60):
        self.folder, self.pool = folder, OwnPool(folder, GEOMETRY, GEOMETRY.end)
        self.pool.publish()
        for block in range(8):
            ctypes.memset(self.pool.address + block * BLOCK_BYTES, block + 1, BLOCK_BYTES)
        self.prefill = Transfers(folder, GROUPS, lease_seconds, "layout", [self.pool.name])
        self.decode, self.holder = Transfers(folder, GROUPS, 60, "layout", []), Holder(folder)
        self.target = ctypes.create_string_buffer(GEOMETRY.end)
        self.loader = Loader(folder, 0, GEOMETRY.shifted(ctypes.addressof(self.target)))

    def grant(self):
        handle = self.prefill.grant(request(handle={"do_remote_decode": True}), [[6, 2, 3]])
        self.holder.hold(self.prefill.take_work().holds)
        return handle

    def load(self, wanted, tokens):
        self.decode.load(wanted, [[0, 1, 2]], tokens)
        for load in self.decode.take_work().loads:
            self.loader.start(load)
        (outcome,) = self.loader.collect(30)
        return outcome


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path)
    yield pair
    pair.loader.close()


@pytest.mark.parametrize(("computed", "blocks"), [(0, [7, 3, 4]), (4, [0, 3, 4]), (8, [0, 0, 4])])
def test_decode_copies_what_it_lacks_and_only_then_frees_prefill(pair, computed, blocks):
    wanted = request(handle=pair.grant())
    assert pair.decode.claim(wanted, computed) == 9 - computed
    outcome = pair.load(wanted, 9 - computed)
    assert list(pair.target.raw[: 3 * BLOCK_BYTES : BLOCK_BYTES]) == blocks
    assert (outcome.error, outcome.bytes) == (None, BLOCK_BYTES * sum(map(bool, blocks)))
    assert pair.holder.release() == set()
    pair.decode.loaded(["r"])
    assert (pair.holder.release(), pair.holder.release()) == ({"r"}, set())
    assert pair.loader.collect(0) == []
    assert pair.decode.claim(wanted, 0) == 0, "after a preemption there is no second attempt"


def test_large_hosts_share_the_copy_between_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(loader_module, "rank_cpus", lambda: set(range(64)))
    pair = Pair(tmp_path)
    wanted = request(handle=pair.grant())
    pair.load(wanted, pair.decode.claim(wanted, 0))
    pair.loader.close()
    assert list(pair.target.raw[: 3 * BLOCK_BYTES : BLOCK_BYTES]) == [7, 3, 4]


def test_a_lease_that_ends_during_the_copy_fails_the_load(tmp_path, monkeypatch):
    pair = Pair(tmp_path, lease_seconds=0)
    wanted, freed = request(handle=pair.grant()), []
    monkeypatch.setattr(memory, "copy", lambda _: freed.extend(pair.holder.release()))
    assert pair.load(wanted, pair.decode.claim(wanted, 0)).error == "the lease has ended"
    pair.loader.close()
    assert freed == ["r"]


@pytest.mark.parametrize("claimed", [False, True])
def test_an_abort_before_the_load_frees_prefill(pair, claimed):
    wanted = request(handle=pair.grant())
    if claimed:
        pair.decode.claim(wanted, 0)
    pair.decode.forget(wanted)
    assert pair.holder.release() == {"r"}


def test_an_abort_during_the_load_keeps_the_lease_until_the_copy_ends(pair):
    wanted = request(handle=pair.grant())
    pair.decode.load(wanted, [[0, 1, 2]], pair.decode.claim(wanted, 0))
    pair.decode.forget(wanted)
    assert pair.holder.release() == set()


@pytest.mark.parametrize("flag", SKIP_FLAGS)
def test_prompt_logprobs_load_nothing_and_free_prefill(pair, flag):
    wanted = request(handle=pair.grant(), **{flag: True})
    pair.decode.load(wanted, [[0, 1, 2]], pair.decode.claim(wanted, 0))
    assert (pair.decode.take_work().loads, pair.holder.release()) == ([], {"r"})


@pytest.mark.parametrize(
    "other",
    [
        {"prompt": [*PROMPT[:-1], 99]},
        {"lora_request": SimpleNamespace(lora_name="other"), "cache_salt": "/stamp"},
        {"mm_features": [SimpleNamespace(identifier="another image")]},
    ],
)
def test_a_lease_serves_only_its_own_prompt(pair, other):
    with pytest.raises(TransferError, match="another prompt"):
        pair.decode.claim(request(handle=pair.grant(), **other), 0)


def test_a_prompt_may_be_an_array_as_in_vllm_0_35(pair):
    assert pair.decode.claim(request(array("i", PROMPT), pair.grant()), 0) == 9


def test_a_load_that_vllm_cuts_short_copies_nothing(pair):
    wanted = request(handle=pair.grant())
    outcome = pair.load(wanted, pair.decode.claim(wanted, 0) - 5)
    assert (outcome.load.target_blocks, outcome.valid_blocks, any(pair.target.raw)) == ([0], 0, False)
    assert outcome.error


def test_a_lease_with_too_few_blocks_proves_none(pair):
    handle = pair.grant()
    path = pair.folder / f"{handle['lease']}.lease"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"blocks": [[2, 3]]}))
    wanted = request(handle=handle)
    outcome = pair.load(wanted, pair.decode.claim(wanted, 0))
    assert outcome.error and outcome.valid_blocks == 0


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"version": 3}, "another release"),
        ({"blocks": [6, 2, 3]}, "unreadable"),
        ({"new": 1}, "unreadable"),
        ({"pools": ["../other"]}, "malformed"),
    ],
)
def test_a_later_or_damaged_lease_is_refused(pair, change, error):
    handle = pair.grant()
    path = pair.folder / f"{handle['lease']}.lease"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TransferError, match=error):
        pair.decode.claim(request(handle=handle), 0)


def test_a_lease_of_another_fingerprint_is_refused_and_left_alone(pair):
    other, handle = Transfers(pair.folder, GROUPS, 60, "float16", []), pair.grant()
    with pytest.raises(TransferError, match="another model"):
        other.claim(request(handle=handle), 0)
    other.forget(request(handle=handle))
    assert (pair.holder.release(), pair.decode.claim(request(handle=handle), 0)) == (set(), 9)


def test_a_decode_maps_only_the_pools_of_its_fingerprint(tmp_path):
    pools = {name: OwnPool(tmp_path, GEOMETRY, GEOMETRY.end) for name in ("old", "new")}
    for name, pool in pools.items():
        pool.publish(name)
    loader = Loader(tmp_path, 0, GEOMETRY, "new")
    loader.close()
    loader._watch_pools(rank_cpus())  # one round, now that it is closed
    assert [path.name for path in loader._pools] == [pools["new"].file]


def test_the_live_files_of_a_later_release_are_skipped_and_kept(pair):
    for suffix in (".pool", ".cache", ".index", ".team"):
        _, descriptor = create_locked(pair.folder, suffix)
        os.write(descriptor, b"1" * (suffix == ".team") + b'{"version": 99, "layout": "layout"}')
    (pair.folder / f"{'b' * 32}.lease").write_text('{"version": 99}\n')
    files = set(pair.folder.iterdir())
    with pytest.raises(TransferError, match="another release"):
        pair.decode.claim(request(handle={"do_remote_prefill": True, "lease": "b" * 32}), 0)
    assert (PeerIndexes(pair.folder, "layout").locate([b"x"]), read_teams(pair.folder)) == ([], [])
    assert free_dead_pools(pair.folder, patience=0) and set(pair.folder.iterdir()) == files


@pytest.mark.parametrize("name", ["../victim", "/etc/passwd", "", None, 5, ["a"], "a" * 32 + "\n"])
def test_a_handle_is_never_a_path(pair, name):
    victim = pair.folder.parent / "victim.lease"
    victim.touch()
    with pytest.raises(TransferError, match="malformed"):
        pair.decode.claim(request(handle={"do_remote_prefill": True, "lease": name}), 0)
    assert victim.exists()


def test_a_dead_prefills_blocks_are_not_served_and_its_successor_clears_them(pair):
    code = (
        "import sys; from pathlib import Path; from tests.connector.test_protocol import Pair;"
        "print(Pair(Path(sys.argv[1])).grant()['lease'])"
    )
    lease = subprocess.check_output([sys.executable, "-c", code, pair.folder], text=True).strip()
    wanted = request(handle={"do_remote_prefill": True, "lease": lease})
    assert "has stopped" in pair.load(wanted, pair.decode.claim(wanted, 0)).error
    living = pair.grant()["lease"]
    successor = OwnPool(pair.folder, GEOMETRY, GEOMETRY.end)
    assert {path.stem for path in pair.folder.iterdir()} == {pair.pool.name, living, successor.name}


def test_a_folder_that_others_can_reach_is_refused(tmp_path):
    (tmp_path / "open").mkdir(mode=0o755)
    (tmp_path / "own").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to(tmp_path / "own")
    for name in ("open", "link"):
        with pytest.raises(PermissionError):
            ensure_private(tmp_path / name)


def test_a_full_tmpfs_gives_a_message_and_no_bus_error(mounter):
    folder = mounter("3m")
    with pytest.raises(RuntimeError, match="no room for a KV pool of 10 MiB"):
        OwnPool(folder, GEOMETRY, 8 * 2**20).publish()
    assert list(folder.iterdir()) == []


def leave_dead_pool(folder):
    code = "import sys, pathlib, tests.connector.test_protocol as t; t.Pair(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, folder], check=True)
    (pool,) = folder.glob("*.pool")
    return pool


def test_freeing_a_dead_pool_waits_for_its_reader_to_unmap_it(mounter):
    folder = mounter("8m")
    readers = [PeerPool(leave_dead_pool(folder))]
    threading.Timer(0.3, readers.clear).start()
    assert free_dead_pools(folder, patience=30)
    assert shutil.disk_usage(folder).used == 0


def test_a_reader_that_never_lets_go_is_reported_and_a_live_pool_stays(tmp_path):
    reader = PeerPool(leave_dead_pool(tmp_path))
    assert not free_dead_pools(tmp_path, patience=0.1) and reader
    living = Pair(tmp_path)
    assert free_dead_pools(tmp_path, patience=0)
    assert [path.stem for path in tmp_path.iterdir()] == [living.pool.name]
    living.loader.close()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KMP_AFFINITY", "granularity=fine,explicit,proclist=[64,65,70]"),
        ("GOMP_CPU_AFFINITY", "64 65 70"),
        ("OMP_PLACES", "{64,65,70}"),
    ],
)
def test_copy_threads_keep_to_the_cores_of_their_rank(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert rank_cpus() == {64, 65, 70}
