"""`up` must not say ready when the transfer is broken on purpose."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pdctl.connector.pool import HEADER_BYTES
from tests.deployment import wait_for

pytestmark = pytest.mark.engine


def test_kv_that_arrives_damaged_fails_the_start(stage):
    """The pool's header lists its layers backwards: every byte still moves, and no load fails."""
    pair = stage.fresh({"transfer": {"connector": "tmpfs"}})
    folder = Path(f"/dev/shm/pdctl-{os.geteuid()}-{pair.name}")

    def damage_pool():
        pool = wait_for(lambda: next(folder.glob("*.pool"), None), 600, "the pool")
        # Decode may have read the header ahead of use, and forgets a pool within a second of its going.
        aside = pool.rename(pool.with_suffix(".reserving"))
        with aside.open("r+b") as file:
            header = json.loads(file.read(HEADER_BYTES).partition(b"\0")[0])
            header["layers"].reverse()
            os.pwrite(file.fileno(), json.dumps(header).encode(), 0)
        time.sleep(1.5)
        aside.rename(pool)

    with ThreadPoolExecutor(1) as saboteur:
        damage = saboteur.submit(damage_pool)
        result = pair.try_up()
        damage.result()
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
