"""Blocks on their way to the disk cache and back, on real files. The rig adds vLLM's scheduler."""

import ctypes
import os
import resource
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from pdctl.connector import disk_reader
from pdctl.connector.block_files import BlockFiles
from pdctl.connector.blocks import Geometry, Layer
from pdctl.connector.disk_lookup import DiskCache
from pdctl.connector.disk_reader import DiskReader
from pdctl.connector.disk_writer import Writer
from pdctl.connector.groups import Group
from pdctl.connector.index import OwnIndex, group_key
from pdctl.connector.loader import Loader
from pdctl.connector.messages import DiskRun, Load, Save
from pdctl.connector.salts import NO_KEY
from pdctl.connector.saver import Saver, busy_workers
from pdctl.connector.store import Store
from tests.deployment import wait_for

BLOCKS, BYTES = 6, 2**15
HASHES = [bytes([number]) * 32 for number in range(3)]
SAVE = Save("r", NO_KEY, HASHES, [[0, 1, 2]], [True], 0, 1.0, 1.0)


class Rank:
    """Its blocks 0 to 2 hold a prompt, and it loads into 3 to 5."""

    def __init__(self, folder, rank=0):
        self.memory = ctypes.create_string_buffer(2 * BLOCKS * BYTES)
        layers = tuple(Layer(number * BLOCKS * BYTES, BYTES, BYTES) for number in range(2))
        self.geometry = Geometry(BLOCKS, layers).shifted(ctypes.addressof(self.memory))
        self.folder, self.index = folder, OwnIndex(folder, "f", [], BLOCKS)
        self.files = BlockFiles(Store(folder / "disk", 2**24), "f", rank, 2 * BYTES)
        self.names = [self.files.name(NO_KEY, group_key(each, 0)) for each in HASHES]
        self.paths = [Path(self.files.store.path(NO_KEY, name)) for name in self.names]
        for block, block_hash in enumerate(HASHES):
            for number, layer in enumerate(self.geometry.layers):
                ctypes.memset(layer.start + block * BYTES, 10 * number + block + 1, BYTES)
            self.index.publish(block, block_hash)

    def write(self, save=SAVE):
        with Path("/proc/self/mem").open("rb") as memory:
            return Writer(self.files, self.geometry, memory.fileno()).do(save, self.index.path)

    def load(self):
        loader = Loader(self.folder, 0, self.geometry, disk=DiskReader(self.files, self.geometry))
        loader.start(Load("r", [DiskRun(NO_KEY, [self.names], 0.0)], [3, 4, 5], is_leased=False))
        (outcome,) = loader.collect(60)
        loader.close()
        return outcome

    @property
    def loaded(self):
        """The values in each layer of the target blocks."""
        starts = (layer.start + block * BYTES for block in (3, 4, 5) for layer in self.geometry.layers)
        return [value for start in starts for value in set(ctypes.string_at(start, BYTES))]

    @property
    def on_disk(self):
        return [self.files.has(NO_KEY, name) for name in self.names]


@pytest.fixture
def rank(tmp_path):
    return Rank(tmp_path)


def test_blocks_are_written_once_and_come_back(rank):
    assert [rank.write()[0]["disk_written_bytes"] for _ in range(2)] == [6 * BYTES, 0]
    assert (rank.load().error, rank.loaded) == (None, [1, 11, 2, 12, 3, 13])


@pytest.mark.parametrize(("owner", "is_written"), [(None, False), (NO_KEY, False), ("a" * 16, True)])
def test_a_write_that_waited_through_a_clearing_brings_nothing_back(rank, owner, is_written):
    rank.write()
    rank.files.store.clear(owner)
    rank.write()
    assert list(map(Path.exists, rank.paths)) == [is_written] * 3
    rank.write(replace(SAVE, arrived=time.time()))
    assert rank.on_disk == [True] * 3


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": lambda path, other: path.unlink(),
    "torn": lambda path, other: os.truncate(path, 100),
    "zeroed": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "another version": lambda path, other: flip(path, 8),
    "one bit": lambda path, other: flip(path, BYTES),
    "another block's": lambda path, other: shutil.copy(other, path),
    "a link": lambda path, other: path.unlink() or path.symlink_to(other),
    "a pipe": lambda path, other: path.unlink() or os.mkfifo(path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_ends_the_load_and_is_replaced(rank, damage):
    rank.write()
    DAMAGE[damage](rank.paths[1], rank.paths[0])
    outcome = rank.load()
    assert (outcome.valid_blocks, outcome.has_disk_failed, rank.loaded) == (1, True, [1, 11, 0, 0, 0, 0])
    for _ in range(2):  # the first only removes what is no plain file
        rank.write()
    assert (rank.load().error, rank.loaded) == (None, [1, 11, 2, 12, 3, 13])


@pytest.mark.parametrize("is_listed_again", [False, True])
def test_a_block_that_is_reused_during_its_copy_is_not_stored(rank, monkeypatch, is_listed_again):
    read = os.preadv

    def read_while_reused(memory, buffers, address):
        if address == rank.geometry.layers[1].start + BYTES:
            rank.index.withdraw([1])
            if is_listed_again:
                rank.index.publish(1, HASHES[1])
        return read(memory, buffers, address)

    monkeypatch.setattr(os, "preadv", read_while_reused)
    assert rank.write()[0]["disk_dropped_writes"] == 1
    assert rank.on_disk == [True, False, False] and rank.files.store.usage()[NO_KEY].blocks == 1


def test_a_write_that_fails_midway_leaves_nothing(rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * BYTES, limits[1]))
    try:
        counts, error = rank.write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert counts["disk_failed_writes"] == 1 and "too large" in error
    assert not any(map(Path.exists, rank.paths)) and rank.files.store.usage()[NO_KEY].bytes == 0


def test_a_read_that_ends_after_its_deadline_writes_to_no_block(rank, monkeypatch):
    rank.write()
    mended, readers, read = threading.Event(), [], BlockFiles.read

    def hang(*args):
        readers.append(threading.current_thread())
        mended.wait()
        return read(*args)

    monkeypatch.setattr(BlockFiles, "read", hang)
    monkeypatch.setattr(disk_reader, "_PATIENCE_SECONDS", 0.01)
    outcome = rank.load()
    mended.set()
    for thread in readers:
        thread.join()
    assert (outcome.valid_blocks, outcome.error) == (0, "reading is slower than computing")
    assert rank.loaded == [0] * 6


def test_a_block_counts_only_if_every_rank_has_it(tmp_path):
    ranks = [Rank(tmp_path, number) for number in range(2)]
    ranks[1].index.withdraw([2])
    for each in ranks:
        each.write()
    disk = DiskCache([each.files for each in ranks], [Group(4)])
    lookup = disk.look_up(SimpleNamespace(request_id="r", cache_salt=None, arrival_time=1.0), HASHES)
    lookup.task.result()
    assert [lookup.block_of(group_key(each, 0)) for each in HASHES] == [0, 1, None]
    assert list(map(list, lookup.run([0, 1]).blocks)) == [each.names[:2] for each in ranks]
    (kept,) = disk.take_saves()
    assert (kept.hashes, kept.reused) == (HASHES[:2], 2)


@pytest.mark.slow
def test_the_writer_is_a_process_of_low_priority_that_is_replaced_if_it_dies(rank):
    before, warnings = set(psutil.Process().children()), []
    saver = Saver(rank.folder, rank.files, rank.geometry, warnings.append)
    wait_for(lambda: not busy_workers(rank.folder))
    (writer,) = set(psutil.Process().children()) - before
    assert (os.sched_getscheduler(writer.pid), writer.ionice().ioclass) == (os.SCHED_BATCH, 3)
    assert writer.nice() == min(19, os.nice(0) + 17)
    writer.suspend()
    saver.add(SAVE, rank.index.path)
    assert busy_workers(rank.folder) == {os.getpid()}
    writer.kill()
    wait_for(lambda: warnings)
    saver.add(SAVE, rank.index.path)
    wait_for(lambda: not busy_workers(rank.folder))
    saver.close()
    assert rank.on_disk == [True] * 3
    assert sum(counts.get("disk_written_bytes", 0) for counts in saver.take_counts()) == 6 * BYTES
