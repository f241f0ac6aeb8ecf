"""Whatever dies or freezes, the deployment heals, and no request fails."""

import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.deployment import Traffic, is_gone, wait_for

pytestmark = pytest.mark.slow

PROMPTS = [" ".join(f"{word}{n}" for n in range(200)) for word in "abc"]
PATIENT = {"supervisor": {"max_restarts": 20}}


@pytest.mark.parametrize(
    ("name", "number"),
    [("decode-0", signal.SIGKILL), ("prefill-0", signal.SIGSTOP)],
    ids=["killed", "frozen"],
)
def test_each_process_is_noticed_and_its_whole_tree_replaced(deploy, name, number):
    pair = deploy(PATIENT).up()
    with Traffic(pair, PROMPTS, 40):
        for count, title in enumerate((None, "EngineCor", "Worker"), 1):
            tree = [pair.process(name), *pair.process(name).children(recursive=True)]
            pair.process(name, title).send_signal(number)
            pair.wait_for_restart(name, count)
            assert all(map(is_gone, tree))
            error = pair.instance(name)["last_error"].splitlines()[0]  # a traceback may follow
            assert (title or "API server") in error and ("frozen" in error) == (number == signal.SIGSTOP)
    status = pair.status()
    assert sorted(each["restarts"] for each in status["instances"]) == [0, 3]
    assert status["transfer"]["verified"] and status["transfer"]["fallbacks"] > 0


def test_a_worker_that_hangs_with_work_pending(deploy, faults):
    pair = deploy({"supervisor": {"freeze_timeout": 3}}).up()
    with Traffic(pair, PROMPTS, 40):
        (faults / "decode.hang").touch()
        pair.wait_for_restart("decode-0", 1)
    assert "no progress" in pair.instance("decode-0")["last_error"]


def test_prefill_is_left_idle_through_a_long_unstreamed_answer(deploy):
    """A probe would make it take its lent cores back."""
    pair = deploy({"supervisor": {"freeze_timeout": 6}}).up()
    before = pair.metrics("prefill-0").steps
    pair.complete("a b c", 900)  # the stand-in takes over 4 s, and a probe is due after 2
    assert pair.metrics("prefill-0").steps == before + 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_proxy_restarts_on_the_same_socket(deploy, number):
    pair = deploy().up()
    answer, proxy = pair.text("a b c", on="prefill-0"), psutil.Process(pair.status()["proxy"]["pid"])
    proxy.send_signal(number)
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: is_gone(proxy) or proxy.status() == "stopped")
    assert pair.text("a b c") == answer, "a client waits in the socket, and is not refused"
    assert pair.status()["proxy"]["restarts"] == 1


def test_a_deleted_pool_is_noticed_even_when_idle_and_decode_lets_go_of_it(deploy):
    pair = deploy().up()
    (pool,) = pair.kv_dir.glob("*.pool")
    pool.unlink()
    pair.wait_for_restart("prefill-0", 1)
    assert pair.instance("decode-0")["restarts"] == 0
    maps = Path(f"/proc/{pair.process('decode-0', 'Worker').pid}/maps")
    wait_for(lambda: pool.name not in maps.read_text())


def test_a_pair_that_stays_broken_ends_with_one_engine_serving(deploy, faults):
    pair = deploy({"supervisor": {"max_restarts": 1}}).up()
    (faults / "decode.corrupt").touch()
    pair.process("prefill-0").kill()
    wait_for(lambda: pair.instance("decode-0")["state"] == "failed")
    assert (pair.status()["state"], pair.status()["transfer"]["verified"]) == ("degraded", False)
    assert pair.text(PROMPTS[0]) == pair.text(PROMPTS[0], on="prefill-0")


def test_an_engine_that_the_proxy_took_out_returns_after_a_canary(deploy, faults):
    pair = deploy().up()
    (faults / "decode.refuse").touch()
    wait_for(lambda: pair.text(PROMPTS[0]) and "The proxy took decode-0 out" in str(pair.status()["events"]))
    (faults / "decode.refuse").unlink()
    pair.wait_until("ready")
    before = pair.metrics("decode-0").transfers
    wait_for(lambda: pair.text(PROMPTS[0]) and pair.metrics("decode-0").transfers > before)
    assert pair.instance("decode-0")["restarts"] == 0


def test_a_crash_loop_ends_in_failed_with_the_first_failure(deploy, faults):
    pair = deploy({"supervisor": {"max_restarts": 2}})
    up = pair.foreground()
    pair.wait_until("ready")
    for role in ("prefill", "decode"):
        (faults / f"{role}.crash").write_text("ValueError: a later failure")
    pair.process("prefill-0", "Worker").kill()
    wait_for(lambda: pair.instance("prefill-0")["state"] == "failed")
    assert pair.instance("prefill-0")["restarts"] == 2
    assert "Worker died" in pair.instance("prefill-0")["last_error"]
    assert pair.text("a b c"), "decode still serves"
    pair.process("decode-0").kill()
    assert up.wait(60) == 1
    assert pair.status()["state"] == "failed" and "Worker died" in pair.status()["error"]
    assert pair.leftovers() == []

    for role in ("prefill", "decode"):
        (faults / f"{role}.crash").unlink()
    assert pair.pdctl("restart").returncode == 0
    assert pair.status()["state"] == "ready" and pair.text("a b c")


def test_a_failed_deployment_is_not_started_again_without_its_key(deploy, faults):
    pair = deploy()
    (faults / "decode.crash").write_text("ValueError: no")
    pair.env["PDCTL_API_KEY"] = "secret"
    assert pair.try_up().returncode == 1
    del pair.env["PDCTL_API_KEY"]
    assert "PDCTL_API_KEY, which is not set here" in pair.pdctl("restart").stderr


def test_a_request_that_kills_engines_is_refused_and_the_deployment_lives(deploy, faults):
    pair, killer = deploy().up(), [6, 6, 6]
    for role in ("prefill", "decode"):
        (faults / f"{role}.killer").write_text(str(killer))

    def is_refused():
        time.sleep(0.5)
        reply = pair.http.post(pair.url + "/v1/completions", json={"prompt": killer, "max_tokens": 1})
        return reply.status_code == 422

    wait_for(is_refused)
    pair.wait_until("ready")
    restarts = [each["restarts"] for each in pair.status()["instances"]]
    assert is_refused() and pair.text("a b c")
    assert [each["restarts"] for each in pair.status()["instances"]] == restarts


def test_a_cleaner_may_remove_the_temporary_folder(deploy):
    pair = deploy().up()
    shutil.rmtree(pair.record()["scratch"])
    assert json.loads(pair.pdctl("status", "--json").stdout)["state"] == "ready"
    assert pair.pdctl("restart", "decode").returncode == 0
    shutil.rmtree(pair.record()["scratch"])
    os.kill(pair.status()["proxy"]["pid"], signal.SIGKILL)
    wait_for(lambda: pair.status()["proxy"]["restarts"])
    assert pair.text("a b c") and pair.instance("prefill-0")["restarts"] == 0


def test_prefill_restarts_where_there_is_no_room_for_two_pools(deploy, mounter):
    limit = {"STANDIN_MEMORY_LIMIT": str(48 * 2**20)}
    prefill = {"kv_cache": "32MiB", "env": limit}
    pair = deploy({"prefill": prefill, "transfer": {"tmpfs": {"path": str(mounter("128m"))}}}).up()
    pair.process("prefill-0", "Worker").kill()
    pair.wait_for_restart("prefill-0", 1)
    assert pair.pdctl("restart", "prefill").returncode == 0
    assert pair.instance("prefill-0")["restarts"] == 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a thread needs another CPU to escape to")
def test_an_escaped_thread_is_pinned_back_before_ready(deploy, faults):
    (faults / "prefill.escape").write_text(" ".join(map(str, os.sched_getaffinity(0))))
    pair = deploy().up()
    assert pair.instance("prefill-0")["repinned_threads"] == 1
    pair.assert_pinned()


def test_an_engine_that_dies_on_its_first_prompt_is_diagnosed(deploy, faults):
    missing = "AttributeError: '_OpNamespace' '_C' object has no attribute 'init_cpu_memory_env'"
    (faults / "unified.crash-in-step").write_text(missing)
    result = deploy({"prefill": None, "decode": None, "unified": {"kv_cache": "4MiB"}}).try_up()
    assert result.returncode == 1 and "init_cpu_memory_env" in result.stderr


def test_an_engine_that_hangs_in_its_first_step_fails_the_start(deploy, faults):
    (faults / "decode.hang").touch()
    result = deploy({"supervisor": {"start_timeout": 15, "freeze_timeout": 15}}).try_up()
    assert result.returncode == 1 and "decode-0" in result.stderr
