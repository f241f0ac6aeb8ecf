"""One engine of a deployment: start it, watch it, and end it."""

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import httpx
import psutil

from pdctl.engine.metrics import EngineMetrics
from pdctl.errors import PdctlError
from pdctl.paths import cache_dir
from pdctl.plan.result import Instance
from pdctl.runtime.handoff import describe
from pdctl.runtime.instance.api import EngineApi, EngineError
from pdctl.runtime.instance.failure import Fault, oom_kills, out_of_memory
from pdctl.runtime.instance.pinning import memory_by_node, pin
from pdctl.runtime.instance.process import Child
from pdctl.runtime.instance.watchdog import Sample, Watchdog
from pdctl.runtime.store.logs import Log
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.system import processes
from pdctl.runtime.system.ports import listens_on

TICK = 0.25
_METRICS_BUSY, _METRICS_IDLE = 1.0, 15.0
_PIN_SECONDS = 20.0
_MEMORY_SECONDS = 120.0
_PROBE_SECONDS = 5.0
# What vLLM logs as it enters each phase of its start, in order.
_PHASES = (
    ("non-default args", "reading the model's config"),
    ("Initializing a V1 LLM engine", "starting workers"),
    ("Starting to load model", "loading weights"),
    ("KV cache size", "preparing the KV cache"),
    ("init engine", "starting the API server"),
)


class Member:
    def __init__(self, instance: Instance, model: str, record: Record, http: httpx.AsyncClient) -> None:
        self.instance, self._record = instance, record
        self.name, self.role = instance.name, instance.role
        self.api = EngineApi(http, instance.name, instance.url, model)
        self._log = Log(record.name, instance.name)
        self.status = describe(instance)
        self.status.log = str(self._log.path)
        self.epoch = 0  # rises with each admission to the proxy
        self.admitted, self.admitted_at = False, 0.0
        self.failures: list[PdctlError] = []  # in a row, the first one first
        self.metrics = EngineMetrics()
        self.has_requests = False  # by the proxy's count
        self.child: Child | None = None
        self._vital: dict[psutil.Process, str] = {}
        self._shared_files: set[str] = set()
        self._scratch = Path(record.scratch or "", instance.name)
        self._oom_kills = 0

    @property
    def is_serving(self) -> bool:
        return self.admitted and self.status.state != "draining"

    def succeed(self, old: "Member") -> None:
        """Take over the history of the engine that had this name."""
        self.epoch, self.status.restarts, self.status.state = old.epoch, old.status.restarts, old.status.state

    async def start(self, timeout: float, may_bind_memory: bool) -> None:
        """Returns when the engine is healthy and pinned."""
        instance = self.instance
        with suppress(OSError):
            self._scratch.mkdir(mode=0o700, exist_ok=True)
        self.metrics, self._vital, self._oom_kills = EngineMetrics(), {}, oom_kills()
        self.status.phase = "importing vLLM"
        child = Child(self._record.token, self.name, self._log, self._follow_phase)
        nodes = instance.memory_nodes if may_bind_memory and not instance.binds_memory else ()
        child.start(instance.argv, {**self._temporary_folders(), **instance.env}, instance.cpus, nodes)
        self.child, self.status.pid = child, child.pid

        deadline = time.monotonic() + timeout
        next_pin = 0.0
        while not await self.api.is_healthy():
            self._check_exit()
            if time.monotonic() > deadline:
                raise Fault(
                    f"{self.name} was still {self.status.phase} after {timeout:.0f} s",
                    f"See `pdctl logs {self.name}`. If it is only slow, raise supervisor.start_timeout.",
                )
            if time.monotonic() > next_pin:  # an escaped worker slows its neighbour's start
                next_pin = time.monotonic() + 3
                self.check_pinning()
            await asyncio.sleep(TICK)
        self._check_exit()
        tree = child.tree()
        if not listens_on(instance.port, tree):
            raise Fault(
                f"another program has taken {self.name}'s port, {instance.port}", "Stop that program."
            )
        self._vital = {
            process: processes.title(process) or "the API server"
            for process in tree
            if process.pid == child.pid or processes.title(process)
        }
        self._shared_files = processes.shared_files(tree)
        self._record.shared_files += self._shared_files
        self.check_pinning()

    async def watch(self, freeze_timeout: float) -> NoReturn:
        """Raises the fault when there is one."""
        answering = True

        async def poll_metrics() -> None:
            nonlocal answering
            while True:
                try:
                    self.metrics, answering = await self.api.metrics(), True
                except EngineError:
                    answering = False
                self.status.running, self.status.waiting = (
                    int(self.metrics.running),
                    int(self.metrics.waiting),
                )
                self.status.kv_use = self.metrics.kv_use
                idle_until = time.monotonic() + _METRICS_IDLE
                await asyncio.sleep(_METRICS_BUSY)
                while answering and self._is_idle() and time.monotonic() < idle_until:
                    await asyncio.sleep(_METRICS_BUSY)

        async def probe() -> None:
            # A slow reader keeps a finished request in the proxy's count, so give the engine real work.
            if time.monotonic() - watchdog.stalled_since > min(_PROBE_SECONDS, freeze_timeout / 3):
                with suppress(EngineError):
                    await self.api.complete([1], 1)

        watchdog = Watchdog(freeze_timeout, self._sample(answering))
        chores = [
            asyncio.create_task(poll_metrics()),
            asyncio.create_task(_every(1.0, probe)),
            asyncio.create_task(_every(_MEMORY_SECONDS, self._measure_memory)),
        ]
        next_pin = time.monotonic() + _PIN_SECONDS
        try:
            while True:
                await asyncio.sleep(2 * TICK)
                if problem := watchdog.judge(self._sample(answering)):
                    raise Fault(f"{self.name}: {problem}")
                if time.monotonic() > next_pin:
                    next_pin = time.monotonic() + _PIN_SECONDS
                    self._oom_kills = oom_kills()  # those so far were not of this engine
                    self.check_pinning()
        finally:
            for chore in chores:
                chore.cancel()

    def check_pinning(self) -> None:
        result = pin(self.instance, self.child.tree() if self.child else ())
        self.status.repinned_threads += result.repinned
        self.status.stray_threads = result.stray

    def confirm_pinning(self) -> None:
        """After the canary, which makes an engine start its last threads."""
        self.check_pinning()
        if self.status.stray_threads:
            warning = f"{self.name} has threads outside its CPUs, and this system forbids moving them"
            if warning not in self._record.status.warnings:
                self._record.status.warnings.append(warning)

    async def stop(self) -> None:
        """Killing is safe: an engine keeps nothing, and its requests were drained or are retried."""
        if self.child:
            await self.child.end()
        processes.remove_files(self._shared_files)
        self._record.shared_files = [
            path for path in self._record.shared_files if path not in self._shared_files
        ]
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._log.close()
        self.status.pid, self.status.phase, self.status.memory_by_node = None, "", {}
        self.status.running, self.status.waiting, self.status.kv_use = 0, 0, 0.0

    def _temporary_folders(self) -> dict[str, str]:
        """What an engine leaves in TMPDIR goes with it, so torch must keep its compile cache elsewhere."""
        kept = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(cache_dir() / "inductor")
        return {"TMPDIR": str(self._scratch), "TORCHINDUCTOR_CACHE_DIR": kept}

    def _is_idle(self) -> bool:
        return not (self.has_requests or self.metrics.running or self.metrics.waiting)

    def _sample(self, answering: bool) -> Sample:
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
        if dead:
            # Deaths spread upwards, so the youngest is the likeliest cause, unless the server was killed.
            ending = self.child and self.child.ending()
            if ending and (dead[-1] == "the API server" or "SIGKILL" in ending):
                self._fail(f"{self.name}: the API server {ending}")
            self._fail(f"{self.name}: {dead[-1]} died")
        return Sample(
            time.monotonic(), stopped, cpu_seconds, self.metrics if answering else None, self.has_requests
        )

    def _check_exit(self) -> None:
        if self.child and (ending := self.child.ending()):
            self._fail(f"{self.name} {ending} while {self.status.phase}")

    def _fail(self, what: str) -> NoReturn:
        raise out_of_memory(what) if oom_kills() > self._oom_kills else Fault(what)

    async def _measure_memory(self) -> None:
        self.status.memory_by_node = await asyncio.to_thread(memory_by_node, self.instance, list(self._vital))

    def _follow_phase(self, line: str) -> None:
        if not self._vital:
            self.status.phase = next((phase for sign, phase in _PHASES if sign in line), self.status.phase)


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> NoReturn:
    while True:
        await chore()
        await asyncio.sleep(seconds)
