"""What every command shares: help, completion, colour, pipes, and other systems."""

import os
import platform
import pty
import re
import subprocess
import sys

import pytest

from pdctl import __version__
from pdctl.cli.main import COMMANDS
from tests.cli.in_process import run

SUBCOMMANDS = ("bench run", "bench kv", "bench report", "export kubernetes", "export systemd")
PDCTL = [sys.executable, "-m", "pdctl"]
# What Windows lacks, of the modules and calls that pdctl uses.
AS_ON_WINDOWS = """
import os, platform, socket, sys
import asyncio, psutil, subprocess, uuid  # each knows its own way there
platform.system = lambda: "Windows"
sys.modules.update(dict.fromkeys(("fcntl", "numa", "pty", "pwd", "resource", "termios", "uvloop")))
del os.geteuid, os.getegid, os.getuid, os.sched_getaffinity, os.sched_setaffinity, os.O_NOFOLLOW
del socket.AF_UNIX
from pdctl.cli.main import main
main()
"""


def test_version():
    assert run("--version").stdout == f"pdctl {__version__}\n"


@pytest.mark.parametrize("command", ["", *COMMANDS, *SUBCOMMANDS])
def test_help_has_an_example_and_fits_80_columns(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = run(*command.split(), "--help")
    assert result.returncode == 0
    assert re.search(r"Examples?:\n +(.+ )?pdctl ", result.stdout)
    assert [line for line in result.stdout.splitlines() if len(line) > 80] == []


def test_a_misspelt_command_is_corrected():
    result = run("statsu")
    assert result.returncode == 2 and "'status'" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "wanted"), [("pdctl re", ["restart", "reload"]), ("pdctl up --to", ["--topology"])]
)
def test_completion(pdctl, words, wanted):
    asking = {"_PDCTL_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert pdctl(env={**os.environ, **asking}).stdout.split() == wanted


@pytest.mark.slow
@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color(home, no_color):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run([*PDCTL, "status"], env=env, stdout=theirs, stderr=theirs, timeout=120)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        screen = terminal.read(4096)
    assert b"no deployment is running" in screen
    assert (b"\x1b[31m" in screen) == (not no_color)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["--help", "detect", "detect --json", "export systemd --model a/b"])
def test_a_closed_pipe_ends_it_quietly(home, command):
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    argv = [*PDCTL, *command.split()]
    result = subprocess.run(argv, env=env, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=120)
    os.close(writer)
    assert result.returncode in (1, 141)
    assert not re.search("Traceback|Broken ?[Pp]ipe|Exception", result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "printed"),
    [
        ("doctor vllm.log", 1, "init_cpu_memory_env"),
        ("export kubernetes -t xpu-pair --set kubernetes.pdctl_image=pdctl:1", 0, "kind: Deployment"),
        ("export systemd -t two-socket", 0, "[Service]"),
    ],
)
def test_doctor_and_export_need_nothing_of_linux(home, tmp_path, command, status, printed):
    error = "AttributeError: '_OpNamespace' '_C' object has no attribute 'init_cpu_memory_env'"
    (tmp_path / "vllm.log").write_text(error)
    argv = [sys.executable, "-c", AS_ON_WINDOWS, *command.split()]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "USERNAME": "me"}
    result = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert (result.returncode, printed in result.stdout) == (status, True), result.stderr


@pytest.mark.parametrize(
    "command", ["up -t two-socket", "status", "top", "logs", "restart", "reload", "down"]
)
def test_deployments_need_linux(monkeypatch, command):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    result = run(*command.split())
    assert result.returncode == 1 and "needs Linux" in result.stderr
