"""Lending for engines that run none of pdctl's code for it: their workers are watched from outside."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pdctl.connector.lending import Team, TeamFile, settle
from pdctl.plan.result import Instance
from pdctl.runtime.instance.pinning import find_spare_threads

_BUSY_POLL_SECONDS = 0.01  # less than a token gap
_IDLE_POLL_SECONDS = 0.25  # nothing is lent then
_QUIET_SECONDS = 0.1  # a worker that has not been seen running for so long is idle


@dataclass
class _Watched:
    file: TeamFile
    has_all_threads: bool
    ran_at: float


class OutsideLender:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._workers: dict[psutil.Process, _Watched] = {}
        self._task: asyncio.Task[None] | None = None

    def add(self, instance: Instance, worker: psutil.Process) -> None:
        """For a worker that has computed something, since its threads are known by their CPU time."""
        if worker in self._workers and self._workers[worker].has_all_threads:
            return
        self.remove(worker)
        cpus, borrow_cpus = instance.rank_cpus[0], instance.borrow_cpus
        spare = find_spare_threads(worker.pid, len(cpus), len(borrow_cpus))
        team = Team(worker.pid, instance.role, cpus, borrow_cpus, spare)
        self._workers[worker] = _Watched(
            TeamFile(self.folder, team), len(spare) == len(borrow_cpus), time.monotonic()
        )
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._watch())

    def remove(self, worker: psutil.Process) -> None:
        if watched := self._workers.pop(worker, None):
            watched.file.close()

    async def _watch(self) -> None:
        while self._workers:
            now, has_changed = time.monotonic(), False
            for worker, watched in self._workers.items():
                with suppress(psutil.Error):
                    if worker.status() == psutil.STATUS_RUNNING:
                        watched.ran_at = now
                if (is_busy := now - watched.ran_at < _QUIET_SECONDS) != watched.file.is_busy:
                    watched.file.set_busy(is_busy)
                    has_changed = True
            if has_changed:
                settle(self.folder)
            is_any_busy = any(watched.file.is_busy for watched in self._workers.values())
            await asyncio.sleep(_BUSY_POLL_SECONDS if is_any_busy else _IDLE_POLL_SECONDS)
