"""A unit's own commands with the stand-in engine, started and stopped as systemd would."""

import select
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cli.in_process import run
from tests.deployment import wait_for
from tests.runtime.conftest import deploy, faults, standin  # noqa: F401
from tests.standin.faults import held_step

pytestmark = pytest.mark.slow


@pytest.fixture
def deployment(deploy, monkeypatch):  # noqa: F811
    made = deploy({"supervisor": {"drain_timeout": "10min", "max_restarts": 0}})
    monkeypatch.setenv("PDCTL_HOME", str(made.home))
    return made


@contextmanager
def started(deployment):
    """Yields the main process, and the socket on which it reports. Only the unit's variables are set."""
    done = run("export", "systemd", "-t", deployment.file)
    assert done.returncode == 0, done.stderr
    lines = [line.partition("=")[::2] for line in done.stdout.splitlines()]
    env = dict(shlex.split(value)[0].split("=", 1) for key, value in lines if key == "Environment")
    env |= {
        "PATH": "/usr/bin:/bin",
        "NOTIFY_SOCKET": f"@{deployment.name}",
        "TEST_DEPLOYMENT": deployment.name,
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{deployment.name}")
        manager.settimeout(300)
        with subprocess.Popen(shlex.split(dict(lines)["ExecStart"]), env=env, cwd="/") as main:
            try:
                yield main, manager
            finally:
                main.terminate()


def test_it_reports_ready_with_a_proven_transfer_and_drains_on_sigterm(deployment, faults):  # noqa: F811
    with started(deployment) as (main, manager):
        assert manager.recv(100) == b"READY=1"
        assert deployment.status()["transfer"]["verified"]
        with ThreadPoolExecutor() as pool, held_step(faults, "decode") as has_begun:
            pieces = pool.submit(list, deployment.stream("one two three", 20))
            wait_for(has_begun)
            main.terminate()
            assert manager.recv(100) == b"STOPPING=1"
        assert len(pieces.result()) == 20
        assert main.wait() == 0
    assert deployment.processes() == []


def test_it_never_reports_ready_when_the_canary_fails(deployment, faults):  # noqa: F811
    (faults / "decode.corrupt").touch()
    with started(deployment) as (main, manager):
        assert main.wait() == 1  # not 2, so systemd tries again
        assert not select.select([manager], [], [], 0)[0]
