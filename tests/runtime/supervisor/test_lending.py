"""Lending between stand-in engines, which compute with the real engine's OpenMP."""

import os
import time

import psutil
import pytest

from pdctl.connector.token_gap import read_token_gap
from tests.deployment import wait_for
from tests.lending import computing_cpus, kept_busy, watch_lending, watch_pacing
from tests.standin.environment import make_engine

pytestmark = pytest.mark.engine

UNPACED = {"lending": {"token_gap": 0}}


@pytest.fixture
def pair(deploy, engine_python, tmp_path):
    """Starts a pair with one core each, and gives those too."""
    python, everywhere = make_engine(tmp_path / "intel", engine_python), os.sched_getaffinity(0)

    def start(topology=None):
        made = deploy(topology)
        made.change({"engine": {"python": python}, "supervisor": {"spare": True}})
        prefill, decode = (each["cpus"][0] for each in made.up().status()["instances"])
        return made, prefill, decode

    first, *others = sorted(everywhere)
    os.sched_setaffinity(0, {first, others[-1]})
    yield start
    os.sched_setaffinity(0, everywhere)


def test_cores_are_lent_and_taken_back(pair, faults):
    made, prefill, decode = pair(UNPACED)
    seen = watch_lending(made, faults)
    assert seen["prefill alone"]["cpus"] == {"prefill-0": [prefill, decode]}
    assert seen["prefill alone"]["borrowed"] == {"prefill-0": [decode], "decode-0": []}
    assert seen["both"]["cpus"] == {"prefill-0": [prefill, prefill], "decode-0": [decode]}
    assert seen["decode alone"]["cpus"] == {"decode-0": [prefill, decode]}
    assert f"prefill-0 may borrow CPUs {decode}, and has none now" in made.pdctl("status", "-v").stdout
    assert [each["stray_threads"] + each["stacked_threads"] for each in made.status()["instances"]] == [0, 0]


def test_an_engine_takes_its_core_back_from_a_frozen_borrower_under_a_frozen_supervisor(pair, faults):
    made, prefill, decode = pair(UNPACED)
    worker, url = made.process("prefill-0", "Worker"), made.engine_url("decode-0")

    def cpus():
        return {cpu for thread in worker.threads() for cpu in os.sched_getaffinity(thread.id)}

    with kept_busy(made, "prefill-0", faults):
        wait_for(lambda: cpus() == {prefill, decode})
        frozen = [psutil.Process(made.status()["pid"]), worker]
        try:
            for process in frozen:
                process.suspend()
            body = {"prompt": [1], "max_tokens": 10**4, "stream": True}
            with made.http.stream("POST", url + "/v1/completions", json=body) as reply:
                next(lines := reply.iter_lines())
                assert cpus() == {prefill}
                lines.close()
        finally:
            for process in frozen:
                process.resume()


def test_a_restarting_engine_has_its_cores_to_itself_and_then_lends_again(pair, faults):
    made, prefill, decode = pair()
    worker = made.process("prefill-0", "Worker")
    (faults / "decode.slow-start").touch()
    with kept_busy(made, "prefill-0", faults):
        wait_for(lambda: computing_cpus(worker) == [prefill, decode])
        made.process("decode-0", "Worker").kill()
        wait_for(lambda: made.instance("decode-0")["phase"] == "loading weights")
        assert set(computing_cpus(worker)) == {prefill}
    (faults / "decode.slow-start").unlink()
    made.wait_for_restart("decode-0", 1)
    with kept_busy(made, "prefill-0", faults):
        wait_for(lambda: computing_cpus(worker) == [prefill, decode])
    assert len(list(made.kv_dir.glob("*.team"))) == 2


def test_the_survivor_borrows_the_core_of_an_engine_that_is_down(pair, faults):
    made, prefill, decode = pair({"supervisor": {"max_restarts": 0}})
    assert (faults / "imports").read_text() == ".."  # once for each engine, whose processes are all forks
    worker = made.process("prefill-0", "Worker")
    made.process("decode-0").kill()
    wait_for(lambda: made.instance("decode-0")["state"] == "failed")
    with kept_busy(made, "prefill-0", faults):
        wait_for(lambda: computing_cpus(worker) == [prefill, decode])


def test_decode_keeps_to_the_token_gap_only_while_prefill_works(pair, faults):
    made, _, decode = pair(UNPACED)
    assert watch_pacing(made, faults) == [decode]
    (made.kv_dir / "token-gap").unlink()
    wait_for(lambda: read_token_gap(made.kv_dir) == 1)
    with kept_busy(made, "prefill-0", faults):
        began = time.monotonic()
        made.text([1], 3, on="decode-0")
        assert time.monotonic() - began > 2
    made.text([1], 1000, on="decode-0")  # at that pace, the client would give up first
