"""The supervisor's side of the spares, whose own side is connector/spare.py."""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from pdctl.connector import spare as protocol
from pdctl.connector.preload import SpareError
from pdctl.errors import PdctlError
from pdctl.plan.result import Plan
from pdctl.runtime.instance.command import Command, command_of
from pdctl.runtime.instance.process import ProcessTree, environment, spawn
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.system.processes import is_alive, mark

_POLL_SECONDS = 0.02


class _Server:
    """An API server. It is the keeper's child, so only the keeper can say how it ended."""

    def __init__(self, pid: int, report: socket.socket) -> None:
        self.pid, self._report = pid, report
        self._status: int | None = None
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        if self._status is None:
            with suppress(BlockingIOError):
                self._status = protocol.receive(self._report)[0].get("status")
                if self._status is None and not (self._process and is_alive(self._process)):
                    self._status = -signal.SIGKILL  # its keeper went first, so this is a guess
        if self._status is not None:
            self._report.close()
        return self._status


class Spare:
    def __init__(self, token: str, command: Command, *, is_paced: bool) -> None:
        assert command.keeper
        self.command, self._token = command, token
        self.is_used = False
        self._server: _Server | None = None  # of its last start, unless another is under way
        self._line, theirs = protocol.new_line()
        with suppress(OSError):
            command.scratch.mkdir(mode=0o700, exist_ok=True)
        with theirs:
            self._keeper = spawn(
                (
                    *command.python,
                    *protocol.command(command.keeper, theirs, is_paced=is_paced, is_keeper=True),
                ),
                environment(command.env, command.keeper.env, mark(token, command.name, is_spare=True)),
                command.cpus,
                command.memory_nodes,
                [theirs.fileno()],
                subprocess.DEVNULL,
            )

    @property
    def has_ended(self) -> bool:
        return self._keeper.poll() is not None

    async def start(self, command: Command, tree: ProcessTree) -> None:
        """Returns when the API server runs. That takes no time, unless the imports are still under way."""
        job = {"argv": command.arguments, "env": mark(self._token, command.name), "descriptors": [1, 2]}
        self.is_used, earlier, self._server = True, self._server, None
        with ExitStack() as on_failure:
            reader, writer = os.pipe()
            output = on_failure.enter_context(os.fdopen(reader, "rb"))
            report, theirs = protocol.new_line()
            on_failure.enter_context(report).setblocking(False)
            with theirs, os.fdopen(writer, "wb"), suppress(OSError):  # then no reply comes
                protocol.send(self._line, job, [theirs.fileno(), writer])
            reply = await self._reply(report)
            if earlier:
                earlier.poll()  # closes its line, where the keeper was late to say how it ended
            if "pid" not in reply:
                raise SpareError(
                    reply.get("error", "it has ended"), is_outdated=reply.get("is_outdated", False)
                )
            self._server = _Server(reply["pid"], report)
            tree.follow(self._server, output)
            on_failure.pop_all()

    def dismiss(self) -> None:
        """Its processes end by themselves, but a keeper notices only when its engine has ended."""
        self._line.close()
        if self._server and not self.has_ended:
            with suppress(psutil.Error):
                for child in psutil.Process(self._keeper.pid).children():
                    if child.pid != self._server.pid:
                        child.kill()

    async def _reply(self, report: socket.socket) -> dict[str, Any]:
        while True:
            with suppress(BlockingIOError):
                return protocol.receive(report)[0]
            with suppress(psutil.Error):
                if psutil.Process(self._keeper.pid).status() == psutil.STATUS_STOPPED:
                    self._keeper.kill()
            await asyncio.sleep(_POLL_SECONDS)


class Spares:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._spares: dict[str, Spare] = {}
        self.failures: dict[str, str] = {}  # for each engine whose next start is plain, why
        self._plan: Plan | None = None
        self._commands: list[Command] = []

    def keep(self, plan: Plan, *, is_paced: bool = True) -> None:
        """One for each engine of this plan, and no others."""
        if plan is not self._plan:
            self._plan = plan
            self._commands = [command_of(each, plan, self._record) for each in plan.instances if plan.spares]
        for name in self._spares.keys() - plan.spares.keys():
            self.drop(name)
        for command in self._commands:
            spare = self._spares.get(command.name)
            # One that ended unused may end again, so it is replaced only when it is needed.
            is_lost = spare and spare.has_ended and not spare.is_used and spare.command == command
            if not is_lost and command.name not in self.failures:
                with suppress(PdctlError):  # the engine's start will say what is wrong
                    self._fitting(command, is_paced=is_paced)

    def take(self, command: Command) -> Spare | None:
        """Even a new one is quicker than a plain start, in which three processes import in turn."""
        if command.keeper is None or command.name in self.failures:
            return None
        return self._fitting(command, is_paced=False)

    def drop(self, name: str) -> None:
        if spare := self._spares.pop(name, None):
            spare.dismiss()

    def suspect(self, name: str, reason: str) -> None:
        self.drop(name)
        self.failures[name] = reason

    def _fitting(self, command: Command, *, is_paced: bool) -> Spare:
        spare = self._spares.get(command.name)
        if spare is None or spare.has_ended or spare.command != command:
            self.drop(command.name)
            spare = self._spares[command.name] = Spare(self._record.token, command, is_paced=is_paced)
        return spare
