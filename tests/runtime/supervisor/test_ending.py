"""However pdctl ends, nothing lingers, and nothing of anyone else's is touched."""

import json
import os
import pty
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pdctl.runtime.store.state_file import folder_of, take_lock
from pdctl.runtime.system.processes import mark
from tests.deployment import is_gone, wait_for
from tests.standin.faults import held_step

pytestmark = pytest.mark.slow


def assert_soon_clean(pair):
    wait_for(lambda: pair.leftovers() == [], what="the leftovers to go")


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGINT, "starting"),
        (signal.SIGHUP, "ready"),
        (signal.SIGKILL, "starting"),
        (signal.SIGKILL, "ready"),
    ],
)
def test_a_signal_to_up(deploy, faults, number, moment):
    if moment == "starting":
        (faults / "decode.slow-start").touch()
    pair = deploy()
    up = pair.foreground()
    sign = "decode-0: starting (loading weights)" if moment == "starting" else "Try it"
    wait_for(lambda: sign in pair.output.read_text())
    up.send_signal(number)
    up.wait(60)
    if number != signal.SIGKILL:
        assert up.returncode == (0 if moment == "ready" else 130)
        assert pair.leftovers() == []
    assert_soon_clean(pair)
    assert "Traceback" not in pair.output.read_text()


def test_ctrl_c_at_any_moment(deploy):
    pair = deploy()
    for delay in (0, 0.002, 0.01, 0.05, 0.2, 0.5):
        before = pair.record()
        up = pair.foreground()
        while pair.record() == before:
            time.sleep(0.001)
        time.sleep(delay)
        up.send_signal(signal.SIGINT)
        up.wait(60)
        assert_soon_clean(pair)
        assert "Traceback" not in pair.output.read_text()


def test_a_closed_terminal(deploy):
    pair, (ours, theirs) = deploy(), pty.openpty()
    pair.env["TERM"] = "xterm"
    up = pair.foreground(stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=lambda: take_terminal(theirs))
    os.close(theirs)
    screen = b""
    while b"Ctrl-C" not in screen:
        screen += os.read(ours, 4096)
    assert b"\x1b[" in screen and b"prefill-0" in screen
    os.close(ours)
    up.wait(60)
    assert_soon_clean(pair)


def take_terminal(descriptor):
    os.setsid()
    os.close(os.open(os.ttyname(descriptor), os.O_RDWR))


def test_sigkill_of_the_supervisor(deploy):
    pair = deploy().up()
    os.kill(pair.status()["pid"], signal.SIGKILL)
    assert_soon_clean(pair)


@pytest.mark.parametrize("command", ["down", "up"])
def test_the_next_command_clears_up_when_the_janitor_was_killed_too(deploy, command):
    pair = deploy().up()
    supervisor = psutil.Process(pair.status()["pid"])
    worker = pair.process("prefill-0", "Worker")
    (pool,) = pair.kv_dir.glob("*.pool")
    next(child for child in supervisor.children() if "pdctl.runtime.system.cleanup" in child.cmdline()).kill()
    supervisor.kill()
    assert json.loads(pair.pdctl("status", "--json").stdout)["state"] == "failed"
    assert worker.is_running()
    assert (pair.try_up() if command == "up" else pair.pdctl("down")).returncode == 0
    assert not pool.exists() and is_gone(worker)


def test_a_reused_pid_and_a_strangers_file_are_left_alone(deploy):
    pair = deploy().up()
    record, theirs = pair.record(), pair.kv_dir / "notes.txt"
    theirs.touch()
    pair.down()
    assert theirs.exists()
    theirs.unlink()
    theirs.parent.rmdir()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        record["owner"][0] = record["status"]["pid"] = stranger.pid
        for instance in record["status"]["instances"]:
            instance["pid"] = stranger.pid
        (pair.home / "state/deployments" / pair.name / "state.json").write_text(json.dumps(record))
        assert pair.down().returncode == 0
        stranger.communicate(b"\n")
    assert stranger.returncode == 0


def test_down_ends_a_frozen_supervisor(deploy):
    pair = deploy().up()
    os.kill(pair.status()["pid"], signal.SIGSTOP)
    assert pair.down().returncode == 0


def test_the_janitor_kills_nothing_while_another_sweeps(home):
    lock = take_lock(folder_of("swept") / "lock", patience=0)
    argv = [sys.executable, "-m", "pdctl.runtime.system.cleanup", "swept", token := secrets.token_hex(8)]
    with (
        subprocess.Popen(["sleep", "60"], env={**os.environ, **mark(token, "decode-0")}) as engine,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL),
    ):
        with pytest.raises(subprocess.TimeoutExpired):
            engine.wait(3)
        os.close(lock)
        assert engine.wait(30) == -signal.SIGKILL


def test_down_lets_a_stream_finish(deploy, faults):
    pair = deploy({"supervisor": {"drain_timeout": 600}}).up()
    with ThreadPoolExecutor() as pool, held_step(faults, "decode") as has_begun:
        pieces = pool.submit(list, pair.stream("a b c", 20))
        wait_for(has_begun)
        down = pool.submit(pair.pdctl, "down")
        wait_for(lambda: pair.http.get(pair.url + "/health").status_code == 503)
    assert (len(pieces.result()), down.result().returncode) == (20, 0)
    assert pair.leftovers() == []


def test_a_second_ctrl_c_stops_at_once(deploy):
    pair = deploy({"supervisor": {"drain_timeout": 600}})
    up = pair.foreground()
    wait_for(lambda: "Try it" in pair.output.read_text())
    stream = pair.stream("a b c", 10**6)
    next(stream)
    up.send_signal(signal.SIGINT)
    wait_for(lambda: pair.http.get(pair.url + "/health").status_code == 503)
    up.send_signal(signal.SIGINT)
    assert up.wait(60) == 0
    assert pair.leftovers() == []


def test_down_stops_a_deployment_whose_state_file_was_overwritten(deploy):
    pair = deploy().up()
    (pair.home / "state/deployments" / pair.name / "state.json").write_text("")
    assert f"{pair.name} is stopped" in pair.pdctl("down").stderr
    assert pair.leftovers() == []


@pytest.mark.parametrize(("content", "cause"), [("", "damaged"), ('{"version": 99}', "newer pdctl")])
def test_a_running_deployment_that_cannot_be_read_is_never_called_absent(pdctl, home, content, cause):
    lock = take_lock(folder_of("d") / "lock", 0)
    (folder_of("d") / "state.json").write_text(content)
    result = pdctl("down")
    assert result.returncode == 1 and cause in result.stderr and f"kill {os.getpid()}" in result.stderr
    os.close(lock)
    assert "No deployment is running" in pdctl("down").stderr
