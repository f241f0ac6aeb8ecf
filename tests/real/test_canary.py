"""`up` must not say ready when the transfer is broken on purpose."""

import fcntl
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from pdctl.connector.pool import HEADER_BYTES
from tests.deployment import wait_for

pytestmark = pytest.mark.engine


def test_kv_that_arrives_damaged_fails_the_start(stage):
    """Prefill's pool is swapped for a file of zeros: every byte still moves, and no load fails."""
    pair = stage.fresh({"transfer": {"connector": "tmpfs"}})
    folder = Path(f"/dev/shm/pdctl-{os.geteuid()}-{pair.name}")
    held = []

    def swap_pool():
        pool = wait_for(lambda: next(folder.glob("*.pool"), None), 600, "the pool")
        decoy = folder / "decoy"
        with pool.open("rb") as real:
            held.append(decoy.open("wb"))
            held[0].write(real.read(HEADER_BYTES))
        held[0].truncate(pool.stat().st_size)
        fcntl.flock(held[0], fcntl.LOCK_EX)
        # Decode may have mapped the real one ahead of use, and lets go within a second of its end.
        pool.unlink()
        time.sleep(1.5)
        with suppress(FileNotFoundError):
            decoy.rename(pool)

    saboteur = threading.Thread(target=swap_pool, daemon=True)
    saboteur.start()
    result = pair.try_up()
    for file in held:
        file.close()
    assert result.returncode == 1
    assert "gave a wrong answer" in result.stderr
    assert "Traceback" not in result.stderr
    assert pair.leftovers() == []


@pytest.mark.long
def test_nixl_that_cannot_reach_its_peer_fails_the_start(stage):
    pair = stage.fresh({"transfer": {"connector": "nixl", "ucx_tls": "self"}})
    result = pair.try_up()
    assert result.returncode != 0
    assert "is ready" not in result.stdout
    assert "Traceback" not in result.stderr
    assert pair.leftovers() == []
