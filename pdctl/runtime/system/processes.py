"""Find and end the processes that a deployment started, and no others.

Each carries the run's random token in its environment. Unlike a pid, that can't be reused, and it
survives the death of a parent.
"""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from pdctl.connector import MARK_VARIABLE

_SHM = Path("/dev/shm")
# Python's shared memory and semaphores, and vLLM's CPU all-reduce buffers.
_SHARED_PREFIXES = ("psm_", "sem.mp-", "vllm_dist_")
_SHM_MAPPING = re.compile(rb" (\d+) +/dev/shm/")


def mark(token: str, name: str, *, is_spare: bool = False) -> dict[str, str]:
    """A spare's is as long as its engine's, which is written over it."""
    # Without SPT_NOENV, vLLM's setproctitle overwrites the environment that /proc shows.
    return {MARK_VARIABLE: f"{token}/{name}{'+' if is_spare else '/'}", "SPT_NOENV": "1"}


def marked(token: str, name: str | None = None) -> list[psutil.Process]:
    """The live processes of one engine or proxy, or of the whole run."""
    needle = f"\0{MARK_VARIABLE}={token}/{f'{name}/' if name else ''}".encode()
    found: set[psutil.Process] = set()
    for pid in psutil.pids():  # thousands on a large host, so each costs only this one read
        with suppress(OSError, psutil.Error):
            if needle in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                found.add(psutil.Process(pid))
    # A child may have been given an environment of its own.
    pids = {process.pid for process in found}
    for process in list(found):
        with suppress(psutil.Error):
            if process.ppid() not in pids:
                found.update(process.children(recursive=True))
    return sorted(filter(is_alive, found), key=lambda process: process.pid)


def is_alive(process: psutil.Process) -> bool:
    try:
        # The first thread of a dying process is a zombie while the others still free its memory.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def title(process: psutil.Process) -> str:
    """vLLM's name for one of its helpers, such as `EngineCore` or `Worker_DP0_TP1`; else empty."""
    name = _own_title(process)
    if name.startswith("Worker") and "_DP" not in name:
        # For a model without experts, vLLM puts the data-parallel rank only in the EngineCore's title.
        with suppress(psutil.Error):
            if rank := re.search(r"_DP\d+", _own_title(process.parent() or process)):
                return name.replace("Worker", f"Worker{rank[0]}")
    return name


def _own_title(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        for name in (*process.cmdline()[:1], process.name()):
            if match := re.match(r"\w+::(\S+)", name):
                return match[1]
    return ""


def shared_files(processes: Iterable[psutil.Process]) -> set[str]:
    """The files in /dev/shm that these processes would leave behind if killed."""
    inodes: set[int] = set()  # a semaphore is mapped under a temporary name
    registrations = set()  # Intel OpenMP's
    for process in processes:
        registrations.add(f"__KMP_REGISTERED_LIB_{process.pid}_{os.getuid()}")
        with suppress(OSError):
            inodes.update(map(int, _SHM_MAPPING.findall(Path(f"/proc/{process.pid}/maps").read_bytes())))
    with suppress(OSError), os.scandir(_SHM) as entries:
        return {
            entry.path
            for entry in entries
            if entry.name in registrations
            or (entry.name.startswith(_SHARED_PREFIXES) and entry.inode() in inodes)
        }
    return set()


def remove_files(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            if Path(path).lstat().st_uid == os.geteuid():
                Path(path).unlink()


def end(token: str, name: str | None = None) -> list[psutil.Process]:
    """Kill, and wait until the memory is free. Returns the processes that would not die."""
    processes = marked(token, name)
    files = shared_files(processes)
    # Python's resource tracker clears shared memory when the others are gone, so it goes last.
    _kill(process for process in processes if not _is_tracker(process))
    _wait(processes, 1)
    deadline = time.monotonic() + 60
    while (processes := [*filter(is_alive, processes), *marked(token, name)]) and (
        time.monotonic() < deadline
    ):
        _kill(processes)
        _wait(processes, 5)
    remove_files(files)
    return processes


def _is_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    return False


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil refuses where the pid has been reused
            process.kill()


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    # Not psutil.wait_procs, which would reap our own children and lose their exit status.
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
