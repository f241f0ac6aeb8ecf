"""The disk cache's folder: its limit, its order of eviction, and what damage and crashes leave of it."""

import os
import random
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdctl.connector.salts import NO_KEY, owned_salt, owner_of, throwaway_salt
from pdctl.connector.store import Entry, Store

ANNA, BEN = "a" * 16, "b" * 16
FILE, ROW, FIXED = 8192, 512, 2**16


@pytest.fixture(autouse=True)
def without_syncs(monkeypatch):
    connect = sqlite3.connect

    def connect_quickly(path):
        index = connect(path)
        index.execute("PRAGMA synchronous = OFF")
        return index

    monkeypatch.setattr(sqlite3, "connect", connect_quickly)


def store_of(folder, blocks):
    return Store(folder, FIXED + blocks * (FILE + ROW))


def put(store, text, at, reused=0, owner=ANNA):
    """A chain with a block for each start of the text. Returns how many fit."""
    chain = [Entry(text[: end + 1].encode(), end, end < reused) for end in range(len(text))]
    fitting = store.reserve(owner, chain, FILE, at)
    for entry in chain[:fitting]:
        Path(store.path(owner, entry.name)).write_bytes(bytes(FILE))
    return fitting


def held(store):
    return {bytes.fromhex(path.name).decode() for path in store.root.glob("blocks/*/*")}


def test_the_limit_holds_and_no_chain_loses_its_start(tmp_path):
    chance, store = random.Random(0), store_of(tmp_path, 12)
    for _ in range(60):
        text = "".join(chance.choices("abc", k=chance.randint(1, 7)))
        # Writers lag, so times come in any order.
        assert put(store, text, chance.uniform(0, 1e5), chance.randint(0, len(text))) == len(text)
        names = held(store)
        assert all(name[:-1] in names for name in names if len(name) > 1)
        assert store.usage()[ANNA].blocks == len(names) <= 12
    assert sum(path.stat().st_size for path in store.root.rglob("*")) <= FIXED + 12 * (FILE + ROW)


def test_what_was_reused_outlasts_newer_blocks_for_some_hours(tmp_path):
    store = store_of(tmp_path, 4)
    put(store, "abc", 1, reused=2)
    for at, text in enumerate(("de", "fg"), 2):
        put(store, text, at)
    assert held(store) == {"a", "ab", "f", "fg"}
    put(store, "hi", 1e5)
    put(store, "jk", 1e5 + 1)
    assert held(store) == {"h", "hi", "j", "jk"}


def test_a_chain_longer_than_the_store_keeps_its_start(tmp_path):
    store = store_of(tmp_path, 3)
    assert put(store, "abcde", 1) == put(store, "abcde", 2) == 3
    assert held(store) == {"a", "ab", "abc"}


def test_a_lower_limit_applies_to_what_other_engines_wrote(tmp_path):
    put(store_of(tmp_path, 9), "abcde", 1)
    store = store_of(tmp_path, 2)
    store.reserve("", [], 0, 0)
    assert held(store) == {"a", "ab"}


def test_what_a_crashed_writer_reserved_is_counted_and_evicted(tmp_path):
    store = store_of(tmp_path, 2)
    store.reserve(ANNA, [Entry(b"torn", 0, False)], FILE, 1)
    Path(store.path(ANNA, b"torn")).write_bytes(b"half")
    assert store.usage()[ANNA].bytes == FILE + ROW
    put(store, "ab", 2)
    assert held(store) == {"a", "ab"}


def test_on_a_nearly_full_disk_it_stops_growing(tmp_path, monkeypatch):
    store = store_of(tmp_path, 9)
    put(store, "abc", 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**29))
    put(store, "de", 2)
    assert held(store) == {"a", "d", "de"}


def spoil_values(path):
    with closing(sqlite3.connect(path)) as index, index:
        index.execute("UPDATE blocks SET owner = 7")


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 5000),
        lambda path: path.write_bytes(b"not an index" * 999),
        lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff")),
        lambda path: shutil.rmtree(path.parents[1]),
        spoil_values,
    ],
)
def test_a_damaged_index_leaves_no_file_uncounted(tmp_path, damage):
    store = store_of(tmp_path / "cache", 3)
    put(store, "abc", 1)
    damage(store.root / "index.sqlite")
    assert put(store, "de", 2) == 2
    assert held(store) == {"d", "de"} and store.usage()[ANNA].blocks == 2


def test_clearing_takes_one_owner_or_all_and_nothing_else(tmp_path):
    store = store_of(tmp_path, 9)
    assert (store.usage(), store.marks(9), store.clear(), list(tmp_path.iterdir())) == ({}, [], None, [])
    (tmp_path / "notes.txt").touch()
    put(store, "ab", 1)
    put(store, "c", 2, owner=BEN)
    store.note(ANNA, [b"hers"])
    store.note(BEN, [b"his"])
    store.count_hit(BEN, 128)
    store.clear(ANNA)
    (usage,) = store.usage().values()
    assert (held(store), store.marks(9), usage.blocks, usage.hit_tokens) == ({"c"}, [b"his"], 1, 128)
    store.clear()
    assert (held(store), store.marks(9), store.usage()) == (set(), [], {})
    assert (tmp_path / "notes.txt").exists()


def test_everything_is_private_even_in_an_open_folder(tmp_path):
    tmp_path.chmod(0o777)
    store = store_of(tmp_path, 3)
    put(store, "a", 1)
    store.root.chmod(0o770)
    put(store, "b", 2)
    for path in (store.root, *store.root.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_a_salt_names_an_owner_and_never_a_path():
    salts = (owned_salt(ANNA, "x"), None, "own", "../../x.y", "/stamp", throwaway_salt() + "/stamp")
    assert list(map(owner_of, salts)) == [ANNA, *[NO_KEY] * 4, None]
