import json
import os
import time
from dataclasses import replace

import pytest

from pdctl.connector.store import Entry, Store
from pdctl.plan.result import DiskCache
from pdctl.runtime.store import disk_cache
from pdctl.runtime.store.state_file import folder_of
from pdctl.topology.load import load_topology
from pdctl.units import GIB
from tests.cli.in_process import run
from tests.plan.builders import machine, model_folder, plan

pytestmark = pytest.mark.usefixtures("home")
ALICE, BOB = "a" * 16, "b" * 16


def started(folder, *owners, name="chat"):
    """As `up` leaves things, with a block and a hit for each owner."""
    folder_of(name).mkdir(parents=True, exist_ok=True)
    made = plan(machine(), name=name)
    disk_cache.prepare(replace(made, disk_cache=folder and DiskCache(str(folder), GIB)))
    store = folder and Store(folder, GIB)
    for owner in owners:
        store.reserve(owner, [Entry(owner.encode(), 0, False)], 4096, time.time())
        store.count_hit(owner, 128)
    return store


def shown(*args):
    result = run("cache", *args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_it_shows_and_clears(tmp_path):
    store = started(tmp_path / "kv", ALICE, BOB)
    whole = shown()
    assert (whole["path"], whole["limit_bytes"], whole["hits"]) == (str(tmp_path / "kv"), GIB, 2)
    assert whole["bytes"] == 2 * store.usage()[ALICE].bytes
    assert "256 tokens" in run("cache", "--path", tmp_path / "kv").stdout
    assert "no blocks of the key alcie" in run("cache", "clear", "--key", "alcie").stdout
    assert shown("chat") == whole
    assert run("cache", "clear").returncode == 0
    assert shown()["bytes"] == 0


def test_blocks_of_earlier_topologies_can_still_be_cleared(tmp_path):
    stores = [started(tmp_path / "old", ALICE), started(tmp_path / "new", BOB)]
    started(None)
    assert (shown()["limit_bytes"], shown()["earlier_paths"]) == (None, [str(tmp_path / "old")])
    run("cache", "clear")
    assert [store.usage() for store in stores] == [{}, {}]


@pytest.mark.parametrize(
    "words",
    [["clear"], ["claer"], ["chat", "clear"], ["clear", "chat", "--key", ""], ["clear", "--path", "/no"]],
)
def test_what_is_unclear_clears_nothing(tmp_path, words):
    stores = [started(tmp_path / name, ALICE, name=name) for name in ("chat", "code")]
    result = run("cache", *words)
    assert (result.returncode, "fix:" in result.stderr) == (2, True)
    assert all(store.usage() for store in stores)


def test_paths_start_at_the_file_or_at_home_and_follow_links(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    (file := tmp_path / "t.yaml").write_text("model: m\ncache: {disk: 1GiB, path: kv}\n")
    assert load_topology(str(file)).cache.path == str(tmp_path / "kv")
    assert load_topology(str(file), None, ["cache.path=~/kv"]).cache.path == str(tmp_path / "me/kv")
    (tmp_path / "kv").symlink_to(tmp_path / "disk")
    assert load_topology(str(file)).cache.path == str(tmp_path / "disk")


@pytest.mark.parametrize(
    "complaint", ["open to other users", "another user", "is a file", "and its disk has"]
)
def test_plan_refuses_a_folder_that_will_not_do(tmp_path, monkeypatch, complaint):
    folder, size = tmp_path / "kv", "900TiB" if "disk" in complaint else "1GiB"
    if complaint == "is a file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o750 if "open" in complaint else 0o700)
    if complaint == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    result = run(
        "plan", "--model", model_folder(tmp_path), "--set", f"cache={{disk: {size}, path: {folder}}}"
    )
    assert (result.returncode, complaint in result.stderr) == (2, True), result.stderr


def test_init_offers_it(tmp_path):
    model = model_folder(tmp_path)
    assert "\n# cache: {disk: 50GiB}" in run("init", model, "-o", "-").stdout
    assert run("init", model, "--disk-cache", "2G", "-o", tmp_path / "t.yaml").returncode == 0
    assert load_topology(str(tmp_path / "t.yaml")).cache.disk == 2 * GIB
