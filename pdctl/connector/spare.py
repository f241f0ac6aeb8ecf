"""An engine's spare: the processes of its next start, which have imported vLLM and wait.

    keeper ─► API server ─► engine cores ─► workers

The keeper stays for as long as the supervisor wants it, and always has one such tree. Where it may, it
imports once and forks the tree. Otherwise each process is spawned with its final environment, and imports.
Either way none has run any of vLLM, so when vLLM spawns a process, a waiting child can take its place.
"""

import ctypes
import fcntl
import json
import multiprocessing.util
import os
import re
import runpy
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NoReturn

from . import MARK_VARIABLE
from .preload import Preloaded, SpareError, bind_openmp
from .spare_tree import Process

MODULE = "pdctl_connector.spare"
# multiprocessing names the descriptors that it passes by number, so a waiting process keeps these free.
_RESERVED_DESCRIPTORS = 256
_LONGEST_MESSAGE = 2**18
# A title replaces the command line where that lies, so empty arguments keep room for an engine's flags.
_TITLE_ROOM = [""] * 4096
# Of the variables that vLLM sets for its children, those that come too late once libraries are loaded.
_READ_AT_LOAD = re.compile(
    r"LD_PRELOAD|GOMP_\w+|KMP_AFFINITY|OMP_PLACES|OMP_PROC_BIND|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)
_spawn = multiprocessing.util.spawnv_passfds


def command(process: Process, line: socket.socket, **flags: bool) -> list[str]:
    """Python's arguments to run this process, with that line to its parent. `main` reads the flags."""
    fields = {**asdict(process), "line": line.fileno(), **flags}
    return ["-m", MODULE, json.dumps(fields), *_TITLE_ROOM]


def new_line() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send(line: socket.socket, message: Mapping[str, Any], descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(line, [json.dumps(message).encode()], descriptors)


def receive(line: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """The message is empty if the other end has gone."""
    with suppress(ConnectionResetError):
        data, descriptors, _, _ = socket.recv_fds(line, _LONGEST_MESSAGE, _RESERVED_DESCRIPTORS)
        return json.loads(data or "{}"), descriptors
    return {}, []


class _Child:
    """A waiting process, as its parent sees it. It ends when its line is closed."""

    def __init__(
        self, process: Process, loaded: Preloaded, others: Sequence[socket.socket], *, is_server: bool = False
    ) -> None:
        self.line, theirs = new_line()
        if process.imports:
            argv = [sys.executable, *command(process, theirs, is_paced=loaded.is_paced, is_server=is_server)]
            theirs.set_inheritable(True)
            self.pid = os.posix_spawn(sys.executable, argv, {**os.environ, **process.env})
        elif pid := _fork(process.env):
            self.pid = pid
        else:
            for line in (self.line, *others):
                line.close()
            _wait_and_run(theirs, process, loaded, is_server=is_server)
        theirs.close()

    def start(self, job: Mapping[str, Any], descriptors: Sequence[int]) -> dict[str, Any]:
        """Returns its `pid`, or an `error`."""
        reply: dict[str, Any] = {}
        with self.line, suppress(OSError):
            send(self.line, job, descriptors)
            reply = receive(self.line)[0]
        return reply or {"error": "it has ended"}


def _fork(env: Mapping[str, str]) -> int:
    """Intel's OpenMP reads its variables within the fork itself, so the child must have them by then."""
    earlier = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    if pid := os.fork():
        for name in env:
            del os.environ[name]
        os.environ.update(earlier)
    return pid


def _keep(line: socket.socket, server: Process, loaded: Preloaded) -> None:
    waiting = _Child(server, loaded, [line], is_server=True)
    while (request := receive(line))[0]:
        job, (report_descriptor, output) = request
        with socket.socket(fileno=report_descriptor) as report:
            report.set_inheritable(False)
            running, reply = waiting, waiting.start(job, [output, output])
            os.close(output)
            try:
                send(report, reply)
            except OSError:  # the start was called off
                os.kill(running.pid, signal.SIGKILL)
            if "error" in reply:
                return
            loaded.is_paced = True
            waiting = _Child(server, loaded, [line, report], is_server=True)
            status = os.waitstatus_to_exitcode(os.waitpid(running.pid, 0)[1])
            with suppress(OSError):
                send(report, {"status": status})


def _wait_and_run(line: socket.socket, process: Process, loaded: Preloaded, *, is_server: bool) -> NoReturn:
    if is_server:
        os.setsid()  # as in a plain start: `top` knows an engine's processes by their session
    children: list[_Child] = []
    for each in process.children:
        children.append(_Child(each, loaded, [line, *(child.line for child in children)]))
    loaded.load(process.imports, line)
    job, descriptors = receive(line)
    if not job:
        os._exit(0)
    try:
        loaded.check()
        if not is_server:
            _check_loaded_alike(job["env"])
        _take_environment(job["env"])
        bind_openmp()
    except SpareError as error:
        send(line, {"error": str(error), "is_outdated": error.is_outdated})
        os._exit(0)
    _take_descriptors(dict(zip(job["descriptors"], descriptors, strict=True)))
    with line:
        send(line, {"pid": os.getpid()})
    loaded.resume()
    _spawn_from(children)
    _run(*job["argv"])


def _check_loaded_alike(env: Mapping[str, str]) -> None:
    """Only after the imports, which set some of these themselves, as on ROCm."""
    for name in filter(_READ_AT_LOAD.fullmatch, {*env, *os.environ}):
        if env.get(name) != os.environ.get(name):
            raise SpareError(f"vLLM gives it another {name} than was planned")


def _take_environment(env: Mapping[str, str]) -> None:
    # pdctl finds an engine's processes by their mark in /proc, which shows only the original strings.
    getenv = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    mark = env[MARK_VARIABLE].encode()
    assert len(mark) == len(os.environb[MARK_VARIABLE.encode()])
    ctypes.memmove(getenv(MARK_VARIABLE.encode()), mark, len(mark))
    # Only what differs, since setproctitle finds the command line by the first variable's address.
    os.environ.update({name: value for name, value in env.items() if os.environ.get(name) != value})


def _take_descriptors(by_number: Mapping[int, int]) -> None:
    for number in range(3, _RESERVED_DESCRIPTORS):
        os.close(number)
    for number, descriptor in by_number.items():
        os.dup2(descriptor, number)
        os.close(descriptor)


def _spawn_from(children: list[_Child]) -> None:
    def spawn(path: Any, arguments: Sequence[Any], passed: Sequence[int]) -> int:
        argv, descriptors = list(map(os.fsdecode, arguments)), [1, 2, *passed]
        if argv[-1] != "--multiprocessing-fork" or not children:
            return _spawn(path, arguments, passed)
        child, reply = children.pop(0), {"error": "vLLM starts it in another way than was planned"}
        if argv[0] == sys.executable and max(passed) < _RESERVED_DESCRIPTORS:
            job = {"argv": argv[argv.index("-c") :], "env": dict(os.environ), "descriptors": descriptors}
            reply = child.start(job, descriptors)
        if "pid" in reply:
            return child.pid
        child.line.close()
        os.kill(child.pid, signal.SIGKILL)
        os.waitpid(child.pid, 0)
        print(f"pdctl: one process starts without its spare, since {reply['error']}", flush=True)
        return _spawn(path, arguments, passed)

    multiprocessing.util.spawnv_passfds = spawn  # type: ignore[assignment]


def _run(option: str, program: str, *arguments: str) -> NoReturn:
    """As `python -c` or `python -m` would."""
    sys.argv = [option, *arguments]
    if option == "-c":
        exec(program, {"__name__": "__main__"})
    else:
        with suppress(ImportError):  # vLLM needs it only for titles too
            import setproctitle

            setproctitle.setproctitle(" ".join(["python", option, program, *arguments]))
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    sys.exit()


def main() -> None:
    fields = json.loads(sys.argv[1])
    line = socket.socket(fileno=fcntl.fcntl(fields["line"], fcntl.F_DUPFD_CLOEXEC, _RESERVED_DESCRIPTORS))
    os.close(fields["line"])
    for number in range(3, _RESERVED_DESCRIPTORS):
        os.dup2(0, number, inheritable=False)
    process, loaded = Process.read(fields), Preloaded(is_paced=fields["is_paced"])
    if not fields.get("is_keeper"):
        _wait_and_run(line, process, loaded, is_server=fields["is_server"])
    loaded.load(process.imports, line)
    _keep(line, process.children[0], loaded)
    os._exit(0)  # tearing the imports down would take a second


if __name__ == "__main__":
    main()
