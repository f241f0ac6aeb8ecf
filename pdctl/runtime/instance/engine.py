"""One start of one engine: run it, watch it, and end it. It reports what it sees, and decides nothing."""

import asyncio
import re
import shutil
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil

from pdctl.connector import lending
from pdctl.connector.preload import SpareError
from pdctl.connector.saver import busy_workers
from pdctl.engine.metrics import EngineMetrics
from pdctl.errors import PdctlError
from pdctl.plan.result import Instance
from pdctl.proxy.proof.api import EngineApi, EngineError
from pdctl.runtime.instance.command import Command
from pdctl.runtime.instance.engine_key import running_key
from pdctl.runtime.instance.failure import oom_kills, out_of_memory
from pdctl.runtime.instance.memory import MemoryPlacement, locate_memory
from pdctl.runtime.instance.pinning import Pinning, pin
from pdctl.runtime.instance.process import ProcessTree
from pdctl.runtime.instance.spare import Spare
from pdctl.runtime.instance.watchdog import Sample, Watchdog
from pdctl.runtime.store.logs import Log
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.system import processes
from pdctl.runtime.system.ports import listens_on
from pdctl.tasks import first

_EXIT_SECONDS = 0.1
_HEALTH_SECONDS = 2.0  # until its log says that it is nearly up
_CONFINE_SECONDS = 5.0
_WATCH_SECONDS = 0.5
_METRICS_BUSY, _METRICS_IDLE = 1.0, 15.0
_PIN_SECONDS = 20.0
_MEMORY_SECONDS = 120.0
_PROBE_SECONDS = 5.0
_WRITE_SECONDS = 10.0  # that a stop waits for the disk cache
_IMPORTING = "importing vLLM"
# What vLLM logs as it enters each part of its start, in order. Its two model runners word one differently.
_ACTIVITIES = (
    ("non-default args", "reading the model's config"),
    ("Initializing a V1 LLM engine", "starting workers"),
    ("Starting to load model|Loading model from scratch", "loading weights"),
    ("KV cache size:", "preparing the KV cache"),
    ("init engine", "starting the API server"),
)


class EngineProcess:
    def __init__(self, instance: Instance, api: EngineApi, record: Record) -> None:
        self.instance, self.name, self._record = instance, instance.name, record
        self.api = replace(api, headers=b"authorization: Bearer %b\r\n" % running_key().encode())
        self.metrics, self.metrics_at = EngineMetrics(), 0.0
        self.has_requests = False  # by the proxy's count
        self.pinning, self.memory = Pinning(), MemoryPlacement()
        self.tree: ProcessTree | None = None
        self.is_starting_from_spare = False
        self.warning = ""
        self._log = Log(record.name, instance.name)
        self._scratch = Path(record.scratch or "", instance.name)
        self._activity = _IMPORTING
        self._vital: dict[psutil.Process, str] = {}  # with their titles
        self._shared_files: set[str] = set()
        self._oom_kills = oom_kills()
        self._is_answering = True
        self._is_placed = False
        self._has_failed = False
        self._kv_dir = Path(record.kv_dir or "")

    async def start(self, command: Command, spare: Spare | None, on_activity: Callable[[str], None]) -> None:
        """Returns when the engine is healthy. After a SpareError, it can be called again."""
        ahead, self._activity = list(_ACTIVITIES), _IMPORTING

        def follow(line: str) -> None:
            # Only forwards, since each rank logs its own start.
            for index, (sign, activity) in enumerate(ahead):
                if re.search(sign, line):
                    del ahead[: index + 1]
                    self._activity = activity
                    return on_activity(activity)

        with suppress(OSError):
            self._scratch.mkdir(mode=0o700, exist_ok=True)
        tree = ProcessTree(self._record.token, self.name, self._log, follow)
        self.is_starting_from_spare = spare is not None
        if spare:
            await spare.start(command, tree)
        else:
            tree.start((*command.python, *command.arguments), command.env, command.cpus, command.memory_nodes)
        self.tree = tree
        try:
            await first(self._healthy(tree), _every(_CONFINE_SECONDS, self._confine))
        except PdctlError as error:
            if not spare or error.fix or tree.killed_by() == signal.SIGKILL:  # no fault of the spare's
                raise
            await tree.end()
            raise SpareError(f"the engine {tree.ending()}") from None
        ahead.clear()
        self.is_starting_from_spare = False

        living = await asyncio.to_thread(tree.processes)
        if not await asyncio.to_thread(listens_on, self.instance.port, living):
            raise PdctlError(
                f"another program has taken {self.name}'s port, {self.instance.port}", "Stop that program."
            )
        self._vital = {
            process: processes.title(process) or "the API server"
            for process in living
            if process.pid == tree.pid or processes.title(process)
        }
        self._shared_files = await asyncio.to_thread(processes.shared_files, living)
        self._record.shared_files += self._shared_files

    @property
    def has_started(self) -> bool:
        return bool(self._vital)

    @property
    def has_ended(self) -> bool:
        return bool(self.tree and self.tree.ending())

    async def watch(self, freeze_timeout: Callable[[], float]) -> NoReturn:
        """Raises when the engine dies or freezes."""
        watchdog = Watchdog(self._sample())

        async def judge() -> None:
            if problem := watchdog.judge(self._sample(), freeze_timeout()):
                self._has_failed = True
                raise PdctlError(f"{self.name}: {problem}")

        async def probe() -> None:
            # A slow reader keeps a finished request in the proxy's count, so give the engine real work.
            if time.monotonic() - watchdog.stalled_since > min(_PROBE_SECONDS, freeze_timeout() / 3):
                with suppress(EngineError):
                    await self.api.work_briefly()

        async def repin() -> None:
            self._oom_kills = oom_kills()  # those so far were not of this engine
            await (self._pin() if self._is_placed else self._confine())

        await first(
            _every(_WATCH_SECONDS, judge),
            _every(_METRICS_BUSY, self._poll_metrics),
            _every(1.0, probe),
            _every(_PIN_SECONDS, repin),
            _every(_MEMORY_SECONDS, self._locate_memory),
        )
        raise AssertionError("the checks never end")

    async def check_placement(self) -> None:
        """After a canary, which makes an engine start its last threads."""
        await self._pin()
        if not self._is_placed:
            self._is_placed = True
            await self._locate_memory()

    def borrowed_cpus(self, by_worker: dict[int, list[int]]) -> list[int]:
        return sorted(cpu for process in self._vital for cpu in by_worker.get(process.pid, ()))

    async def stop(self) -> None:
        """Killing is safe: its requests were drained or are retried, and the disk cache bears it."""
        # Its last prompts are worth a moment, unless it has died or frozen and a replacement is due.
        deadline = time.monotonic() + _WRITE_SECONDS
        while not self._has_failed and self._is_writing() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self.tree:
            await self.tree.end()
        elif self.is_starting_from_spare:  # it may have begun just as its start was called off
            await asyncio.to_thread(processes.end, self._record.token, self.name)
        self._settle()  # its replacement needs its cores
        processes.remove_files(self._shared_files)
        record = self._record
        record.shared_files = [path for path in record.shared_files if path not in self._shared_files]
        await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)
        self._log.close()

    async def _healthy(self, tree: ProcessTree) -> None:
        is_healthy, ask_at = False, 0.0
        while not is_healthy:
            await asyncio.sleep(_EXIT_SECONDS)
            if time.monotonic() >= ask_at or self._activity == _ACTIVITIES[-1][1]:
                is_healthy, ask_at = await self.api.is_healthy(), time.monotonic() + _HEALTH_SECONDS
            if ending := tree.ending():
                self._fail(f"{self.name} {ending} while {self._activity}")

    async def _confine(self) -> None:
        """While an engine starts, only fetch back what has left it: its workers inherit any narrower mask."""
        found = await self._move_threads(replace(self.instance, rank_cpus=()))
        self.pinning = replace(self.pinning, repinned=self.pinning.repinned + found.repinned)

    async def _pin(self) -> None:
        found = await self._move_threads(self.instance)
        # GNU OpenMP ends threads that a small operation leaves out, and binds new ones for the next.
        idle = found.idle_cpus
        if self._is_placed and not found.stacked:
            idle &= self.pinning.idle_cpus
        self.pinning = replace(found, repinned=self.pinning.repinned + found.repinned, idle_cpus=idle)

    async def _move_threads(self, instance: Instance) -> Pinning:
        return await asyncio.to_thread(
            lambda: pin(instance, processes.marked(self._record.token, self.name), self._settle())
        )

    async def _locate_memory(self) -> None:
        if self._is_placed:
            self.memory = await asyncio.to_thread(locate_memory, self.instance, list(self._vital))

    async def read_metrics(self) -> None:
        self.metrics, self.metrics_at = await self.api.metrics(), time.time()

    async def _poll_metrics(self) -> None:
        try:
            await self.read_metrics()
            self._is_answering = True
        except EngineError:
            self._is_answering = False
        idle_until = time.monotonic() + _METRICS_IDLE
        while self._is_answering and self._is_idle() and time.monotonic() < idle_until:
            await asyncio.sleep(_METRICS_BUSY)

    def _settle(self) -> set[int]:
        """Put the spare threads of all engines where lending wants them. Returns their ids."""
        teams = lending.settle(self._kv_dir) if self.instance.lender else []
        return {thread for team in teams for thread in team.spare_threads}

    def _is_writing(self) -> bool:
        return not busy_workers(self._kv_dir).isdisjoint(process.pid for process in self._vital)

    def _is_idle(self) -> bool:
        return not (self.has_requests or self.metrics.has_work)

    def _sample(self) -> Sample:
        stopped, cpu_seconds, dead = None, 0.0, []
        for process, title in self._vital.items():
            try:
                with process.oneshot():
                    state, times = process.status(), process.cpu_times()
            except psutil.Error:
                state = psutil.STATUS_DEAD
            if state in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
                dead.append(title)
                continue
            cpu_seconds += times.user + times.system
            if state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                stopped = title
        if dead and self.tree:
            # Deaths spread upwards, so the youngest is the likeliest cause, unless the server was killed.
            ending = self.tree.ending()
            if ending and (dead[-1] == "the API server" or self.tree.killed_by() == signal.SIGKILL):
                self._fail(f"{self.name}: the API server {ending}")
            self._fail(f"{self.name}: {dead[-1]} died")
        metrics = self.metrics if self._is_answering else None
        return Sample(time.monotonic(), stopped, cpu_seconds, metrics, self.has_requests)

    def _fail(self, what: str) -> NoReturn:
        self._has_failed = True
        raise out_of_memory(what) if oom_kills() > self._oom_kills else PdctlError(what)


async def _every(seconds: float, check: Callable[[], Awaitable[None]]) -> None:
    while True:
        await check()
        await asyncio.sleep(seconds)
