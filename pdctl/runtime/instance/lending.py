"""Lending for engines that run none of pdctl's code for it: their workers are watched from outside.

The watcher is a process of its own, and the supervisor watches that. So either may freeze or die, and no
core stays lent.
"""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from pdctl.connector.lending import Team, TeamFile, settle
from pdctl.plan.result import Instance
from pdctl.runtime.instance import lending_watcher
from pdctl.runtime.instance.pinning import find_spare_threads
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.system.processes import mark

_CHECK_SECONDS = 0.5


class OutsideLender:
    def __init__(self, record: Record) -> None:
        self.folder, self._token = Path(record.kv_dir or ""), record.token
        self._files: dict[int, TeamFile] = {}  # by worker
        self._whole: set[int] = set()  # the workers whose spare threads have all been found
        self._watcher: psutil.Popen | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, instance: Instance, pid: int) -> None:
        """For a worker that has computed something, since its threads are known by their CPU time."""
        if pid in self._whole:
            return
        self.remove(pid)
        cpus, wanted = instance.rank_cpus[0], min(len(instance.rank_cpus[0]), len(instance.borrow_cpus))
        spare = find_spare_threads(pid, len(cpus), wanted)
        team = Team(pid, instance.role, cpus, instance.borrow_cpus, spare, instance.sibling_cpus)
        self._files[pid] = TeamFile(self.folder, team)
        if len(spare) == wanted:
            self._whole.add(pid)
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._keep_watcher())

    def remove(self, pid: int) -> None:
        self._whole.discard(pid)
        if file := self._files.pop(pid, None):
            file.close()
        self._stop_lending()

    async def _keep_watcher(self) -> None:
        while self._files:
            if not self._is_watching():
                self._stop_lending()
                files = {pid: file.descriptor for pid, file in self._files.items()}
                argv = [sys.executable, "-m", lending_watcher.__name__, str(self.folder)]
                with suppress(OSError):
                    self._watcher = psutil.Popen(
                        [*argv, *(f"{pid}:{descriptor}" for pid, descriptor in files.items())],
                        env={**os.environ, **mark(self._token, "lending")},
                        pass_fds=list(files.values()),
                    )
            await asyncio.sleep(_CHECK_SECONDS)

    def _is_watching(self) -> bool:
        watcher = self._watcher
        return watcher is not None and watcher.poll() is None and watcher.status() != psutil.STATUS_STOPPED

    def _stop_lending(self) -> None:
        """Until the next watcher runs."""
        if watcher := self._watcher:
            self._watcher = None
            with suppress(psutil.Error):
                watcher.kill()
                watcher.wait()
            for file in self._files.values():
                file.set_busy(True)
            settle(self.folder)
