"""Every fault in turn, under steady streams and with a disk cache. With -s it prints what each one cost.

It needs root, to mount a disk that it can fill.
"""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from pdctl.connector.salts import owned_salt, throwaway_salt
from tests.deployment import Traffic, wait_for
from tests.real.disk import block_files, disk_count, wait_for_writes
from tests.real.pairs import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(5400)]

PROCESSES = {"API server": None, "EngineCore": "EngineCor", "worker": "Worker"}
BLOCK, ANSWER_TOKENS = 128, 8


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "intact": lambda path: None,
    "flipped": flip_a_bit,
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "torn": lambda path: os.truncate(path, 1000),
    "deleted": lambda path: path.unlink(),
}


class Kept:
    """A prompt whose blocks have a folder of their own on the disk."""

    def __init__(self, pair, disk, number, length=BLOCK + 20):
        self._pair, self._disk, self._owner = pair, disk, f"{number + 1:016x}"
        self._prompt = prompt_of(length, number)
        self._answer = pair.text(self._prompt, ANSWER_TOKENS, cache_salt=throwaway_salt())

    def ask(self):
        salt = owned_salt(self._owner, "kept")
        assert self._pair.text(self._prompt, ANSWER_TOKENS, cache_salt=salt) == self._answer

    @property
    def files(self):
        return block_files(self._disk, self._owner)

    @property
    def sizes(self):
        return [path.stat().st_size for path in self.files]


@pytest.fixture
def disk(stage, tmp_path):
    if os.geteuid():
        pytest.skip("it needs root, to mount a disk")
    image, folder = tmp_path / "disk.img", tmp_path / "disk"
    folder.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m", "0", image, "1G"], check=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield folder / "cache"
        stage.clear()
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        image.unlink()


def faults(pair):
    def send(name, title, number):
        return lambda: pair.process(name, title).send_signal(number)

    for name in ("prefill-0", "decode-0"):
        for process, title in PROCESSES.items():
            yield f"SIGKILL of {name[:-2]}'s {process}", send(name, title, signal.SIGKILL)
    yield "decode's worker frozen (SIGSTOP)", send("decode-0", "Worker", signal.SIGSTOP)
    yield "the KV file deleted", lambda: next(pair.kv_dir.glob("*.pool")).unlink()


def fill(path):
    with path.open("ab") as file:
        for power in range(30, 11, -1):
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), path.stat().st_size, 2**power)


def kill_in_mid_write(pair, kept):
    """Prefill's writer is stopped while it has a block's file open, and then dies with its worker."""
    worker = pair.process("prefill-0", "Worker")
    (writer,) = (child for child in worker.children() if "disk_writer" in " ".join(child.cmdline()))

    def is_caught():
        writer.suspend()
        if {file.path for file in writer.open_files()}.intersection(map(str, kept.files)):
            return True
        writer.resume()
        return False

    with ThreadPoolExecutor(1) as client:
        answer = client.submit(kept.ask)
        deadline = time.monotonic() + 300
        while not is_caught():
            assert time.monotonic() < deadline, "no write was caught"
            time.sleep(0.002)
        worker.kill()
        writer.kill()
        pair.wait_until("degraded")
        answer.result()


def test_no_request_fails_or_gets_a_wrong_answer(stage, disk):
    topology = {"supervisor": {"max_restarts": 20}, "cache": {"disk": "900MiB", "path": str(disk)}}
    pair = stage.fresh(topology).up()
    print("\n| fault | requests sent | failed or wrong | time to notice | time to recover |")
    print("|---|---|---|---|---|")

    def restarts():
        return sum(each["restarts"] for each in pair.status()["instances"])

    def report(fault, began, noticed=""):
        recovered, moved = time.monotonic(), pair.metrics("decode-0").transfers
        wait_for(lambda: pair.metrics("decode-0").transfers >= moved + 2, 120, "hand-overs to resume")
        sent, bad = sum(at > began for at in traffic.sent), traffic.failed + traffic.wrong
        print(f"| {fault} | {sent} | {len(bad)} | {noticed} | {recovered - began:.0f} s |", flush=True)
        assert bad == []

    def streams():
        return Traffic(pair, [prompt_of(150), prompt_of(40)], 32)

    with streams() as traffic:
        for count, (fault, cause) in enumerate(faults(pair), 1):
            began = time.monotonic()
            cause()
            pair.wait_until("degraded")
            noticed = time.monotonic() - began
            wait_for(lambda count=count: restarts() >= count, 120, "the restart")
            pair.wait_until("ready", 900)
            assert restarts() == count, "an innocent engine was restarted"
            report(fault, began, f"{noticed:.1f} s")

    # Writes yield to streams, so the faults that need certain blocks on disk are prepared without any.
    wait_for_writes(pair)
    long = Kept(pair, disk, len(DAMAGE), length=12 * BLOCK + 20)
    kill_in_mid_write(pair, long)
    wait_for(lambda: restarts() > count, 120, "the restart")
    pair.wait_until("ready", 900)
    kept = {name: Kept(pair, disk, number) for number, name in enumerate(DAMAGE)}
    for each in [long, *kept.values()] * 2:  # what is reused outlasts the streams' blocks
        each.ask()
    wait_for_writes(pair)
    assert long.sizes == kept["intact"].sizes * 12, "the torn chain was not mended"
    for name, damage in DAMAGE.items():
        damage(*kept[name].files)

    with streams() as traffic:
        began = time.monotonic()
        assert pair.pdctl("restart").returncode == 0  # which empties the caches in memory
        report("a rolling restart", began)
        settled = restarts()

        began = time.monotonic()
        long.ask()
        wait_for(lambda: disk_count(pair, "hit_tokens") == 12 * BLOCK, 60, "the mended chain's hit")
        report("a kill in mid-write, and its blocks loaded", began)

        began = time.monotonic()
        for each in kept.values():
            each.ask()
        wait_for(lambda: disk_count(pair, "failed_loads") == 2, 60, "both checksums to fail")
        assert disk_count(pair, "hit_tokens") == 13 * BLOCK
        (index,) = disk.glob("*/index.sqlite")
        index.write_bytes(b"damaged" * 1000)
        report("damaged files and a damaged index on disk", began)

        wait_for(lambda: not long.files, what="the store to start afresh")
        filler = disk.with_name("filler")
        began, before = time.monotonic(), disk_count(pair, "failed_writes")
        wait_for(lambda: fill(filler) or disk_count(pair, "failed_writes") > before, what="a write to fail")
        report("a full disk", began)
        before = disk_count(pair, "written_bytes")
        filler.unlink()
        wait_for(lambda: disk_count(pair, "written_bytes") > before, what="writes to resume")
    assert (pair.status()["state"], restarts()) == ("ready", settled), "the disk's faults cost an engine"
