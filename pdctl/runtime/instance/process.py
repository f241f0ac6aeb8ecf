"""One process tree that the supervisor started: an engine, or the proxy."""

import asyncio
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Protocol

import psutil

from pdctl.errors import PdctlError
from pdctl.runtime.store.logs import Log
from pdctl.runtime.system.processes import end, mark, marked

_KEPT_LINES = 600
_LONGEST_LINE = 64 * 1024
# The engines' key comes from the topology or from `up`. The others are meant for pdctl alone.
_NOT_INHERITED = ("VLLM_API_KEY", "NOTIFY_SOCKET", "PDCTL_API_KEY")


class Started(Protocol):
    pid: int

    def poll(self) -> int | None: ...


class ProcessTree:
    def __init__(
        self, token: str, name: str, log: Log, on_line: Callable[[str], None] = lambda _: None
    ) -> None:
        self._token, self._name, self._log, self._on_line = token, name, log, on_line
        self._unfinished = b""
        self.recent: deque[str] = deque(maxlen=_KEPT_LINES)

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cpus: Sequence[int],
        memory_nodes: Sequence[int] = (),
        pass_fds: Sequence[int] = (),
    ) -> None:
        env = environment(env, mark(self._token, self._name))
        process = spawn(argv, env, cpus, memory_nodes, pass_fds, subprocess.PIPE)
        assert process.stdout
        self.follow(process, process.stdout)

    def follow(self, process: Started, output: IO[bytes]) -> None:
        self._process, self._output = process, output
        os.set_blocking(output.fileno(), False)
        asyncio.get_running_loop().add_reader(output, self._read)

    @property
    def pid(self) -> int:
        return self._process.pid

    def ending(self) -> str | None:
        """How the first process ended, if it has."""
        code = self._process.poll()
        if code is None:
            return None
        killer = self.killed_by()
        return f"was killed by {killer.name}" if killer else f"exited with status {code}"

    def killed_by(self) -> signal.Signals | None:
        number = -(self._process.poll() or 0)
        return signal.Signals(number) if number in set(signal.Signals) else None

    def processes(self) -> list[psutil.Process]:
        return marked(self._token, self._name)

    def ask_to_stop(self) -> None:
        if self._process.poll() is None:
            os.kill(self.pid, signal.SIGTERM)

    async def end(self) -> None:
        await asyncio.to_thread(end, self._token, self._name)
        self._process.poll()
        while not self._output.closed and self._read():
            pass
        self._close_output()

    def _read(self) -> bool:
        try:
            data = os.read(self._output.fileno(), 256 * 1024)
        except BlockingIOError:
            return False
        *lines, self._unfinished = re.split(rb"[\r\n]", self._unfinished + data)
        if not data or len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = b""
        if texts := [line.decode(errors="replace") for line in lines if line.strip()]:
            self._log.write(texts)
            self.recent.extend(texts)
            for text in texts:
                self._on_line(text)
        if not data:
            self._close_output()
        return bool(data)

    def _close_output(self) -> None:
        if not self._output.closed:
            asyncio.get_running_loop().remove_reader(self._output)
            self._output.close()


def environment(*added: Mapping[str, str]) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    return inherited | {"PYTHONUNBUFFERED": "1"} | {key: each[key] for each in added for key in each}


def spawn(
    argv: Sequence[str],
    env: Mapping[str, str],
    cpus: Sequence[int],
    memory_nodes: Sequence[int],
    pass_fds: Sequence[int],
    output: int,
) -> "subprocess.Popen[bytes]":
    def bind_and_spawn() -> "subprocess.Popen[bytes]":
        _bind_this_thread(cpus, memory_nodes)
        return subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
            start_new_session=True,
        )

    # A child inherits the binding of the thread that starts it, so a throw-away thread does.
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(bind_and_spawn).result()
    except OSError as error:
        raise PdctlError(f"can't run {argv[0]}: {error.strerror}") from None


def _bind_this_thread(cpus: Sequence[int], memory_nodes: Sequence[int]) -> None:
    """As far as the system allows. The plan has warned of what it does not, and the pinning check looks."""
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    if memory_nodes:
        with suppress(OSError, AttributeError):  # how py-libnuma fails without libnuma
            from numa.memory import set_membind_nodes

            set_membind_nodes(*memory_nodes)
