"""Lend the cores of an engine that is down or starting, which can't yet do so itself."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from pdctl.connector.lending import Team, TeamFile, settle
from pdctl.plan.result import Plan
from pdctl.runtime.instance.engine import EngineProcess

_BUSY_CORES = 1.2  # most of a start takes one; loading weights may take all


class IdleCores:
    def __init__(self) -> None:
        self._files: dict[tuple[Path, tuple[int, ...]], TeamFile] = {}
        self._readings: dict[EngineProcess, tuple[float, float]] = {}

    def lend(self, plan: Plan, processes: Iterable[EngineProcess]) -> None:
        by_name = {process.name: process for process in processes}
        load = self._measure(
            each for each in by_name.values() if each.instance.lender and not each.has_started
        )
        wanted = set()
        for instance in (each for each in plan.instances if each.lender):
            process = by_name.get(instance.name)
            if process is None or load.get(process, _BUSY_CORES) < _BUSY_CORES:
                wanted.add((Path(plan.transfer.kv_dir or ""), instance.rank_cpus[0][process is not None :]))
        changed = wanted ^ self._files.keys()
        for folder, cpus in changed:
            with suppress(OSError):
                if (folder, cpus) in wanted:
                    team = Team(os.getpid(), "starting", cpus, (), ())
                    self._files[folder, cpus] = file = TeamFile(folder, team)
                    file.set_busy(False)
                else:
                    self._files.pop((folder, cpus)).remove()
        for folder in {folder for folder, _ in changed}:
            settle(folder)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].remove()

    def _measure(self, processes: Iterable[EngineProcess]) -> Mapping[EngineProcess, float]:
        """How many cores each has used since the last look."""
        before, self._readings = (
            self._readings,
            {each: (time.monotonic(), _cpu_seconds(each)) for each in processes},
        )
        return {
            each: (used - before[each][1]) / (now - before[each][0]) if each in before else 0
            for each, (now, used) in self._readings.items()
        }


def _cpu_seconds(engine: EngineProcess) -> float:
    total = 0.0
    with suppress(psutil.Error):
        if engine.tree:
            server = psutil.Process(engine.tree.pid)
            for process in (server, *server.children(recursive=True)):
                total += sum(process.cpu_times()[:2])
    return total
