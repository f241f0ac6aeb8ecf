"""Who computes on each core, by the kernel's count of each thread's time and of where it last ran."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pdctl.host import sysfs
from pdctl.host.activity import read_cpu_times
from pdctl.host.cpus import read_cpus
from pdctl.host.machine import Core
from pdctl.host.nodes import read_nodes

OTHER = ""  # in place of an engine's name: any other program
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_LEAST_LOAD = 0.1  # of a core; less counts as idle
_LEAST_OTHER_LOAD = 0.3


@dataclass(frozen=True)
class CoreUse:
    core: Core
    user: str | None = None  # the engine that has had most of it, else OTHER; None while it is idle
    load: float = 0.0  # that user's, from 0 to 1


def read_cores(root: Path = Path("/")) -> list[Core]:
    """All of them, whichever this process may use."""
    cpus = read_cpus(root, sysfs.read_fields(root / "proc/cpuinfo"))
    nodes = read_nodes(root, frozenset(cpu.id for cpu in cpus))
    node_of = {cpu: node.id for node in nodes for cpu in node.cpus}
    siblings = defaultdict(list)
    for cpu in cpus:
        siblings[cpu.socket, node_of.get(cpu.core, 0), cpu.core].append(cpu.id)
    return [Core(tuple(ids), socket, node) for (socket, node, _), ids in sorted(siblings.items())]


class ThreadTimes:
    """Of one process. Engines have thousands of threads, most asleep, and each takes a read of its own.

    So those that ran last are read first, and only until they account for the process's own time.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._ticks: dict[str, int] = {}  # by thread, in the order of reading
        self._explained = 0  # of the process's ticks
        self.advance(0)

    def advance(self, tolerance: float) -> list[tuple[int, int]]:
        """The CPU and the new ticks of each thread that has run. It may leave `tolerance` ticks for later."""
        total, found = _read_stat(f"{self._folder}/stat")[0], []
        ran: dict[str, int] = {}
        slept: dict[str, int] = {}

        def read(thread: str) -> None:
            with suppress(OSError):  # it has ended
                earlier = self._ticks.pop(thread, 0)
                ticks, cpu = _read_stat(f"{self._folder}/task/{thread}/stat")
                (ran if ticks > earlier else slept)[thread] = ticks
                if ticks > earlier:
                    found.append((cpu, ticks - earlier))
                    self._explained += ticks - earlier

        for thread in list(self._ticks):
            if total - self._explained < tolerance:
                break
            read(thread)
        if total - self._explained >= tolerance:
            for thread in {*os.listdir(f"{self._folder}/task")} - ran.keys() - slept.keys():  # noqa: PTH208
                read(thread)
            self._explained = total  # the rest was of threads that have ended
        self._ticks = ran | slept | self._ticks
        return found


class CoreSampler:
    def __init__(self, cores: list[Core]) -> None:
        self._cores = cores
        self._processes: dict[int, ThreadTimes] = {}
        self._busy: dict[int, float] = {}
        self._sampled_at = time.monotonic()

    def sample(self, engines: Mapping[int, str]) -> list[CoreUse]:
        """Since the last call. `engines` has the names by pid; each has a session of its own."""
        now = time.monotonic()
        busy = {cpu: each.busy * _TICKS_PER_SECOND for cpu, each in read_cpu_times().items()}
        span = max(1.0, (now - self._sampled_at) * _TICKS_PER_SECOND)
        loads = {cpu: (ticks - self._busy.get(cpu, ticks)) / span for cpu, ticks in busy.items()}
        self._sampled_at, self._busy = now, busy
        known, self._processes = self._processes, {}
        sessions, ran = {}, []
        for pid, engine in engines.items():
            with suppress(OSError):  # it has ended
                sessions[os.getsid(pid)] = engine  # one that a spare started is not its session's leader
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
            with suppress(OSError):
                if name := sessions.get(os.getsid(pid)):
                    if times := known.get(pid):
                        ran += [(name, cpu, ticks / span) for cpu, ticks in times.advance(_LEAST_LOAD * span)]
                    self._processes[pid] = times or ThreadTimes(f"/proc/{pid}")
        return attribute(self._cores, loads, ran)


def attribute(
    cores: list[Core], loads: Mapping[int, float], ran: list[tuple[str, int, float]]
) -> list[CoreUse]:
    """`loads` is by CPU, and `ran` has an engine, a CPU and a load for each thread."""
    core_of = {cpu: index for index, core in enumerate(cores) for cpu in core.cpus}
    users: list[dict[str, float]] = [defaultdict(float) for _ in cores]
    for name, cpu, load in ran:
        if cpu in core_of:
            users[core_of[cpu]][name] += load
    busy = [sum(loads.get(cpu, 0) for cpu in core.cpus) for core in cores]
    # A thread that has moved leaves time on a core that nobody claims. Only the rest is other programs'.
    surplus = sum(busy) - sum(load for _, _, load in ran)
    unclaimed = [(load - sum(users[index].values()), index) for index, load in enumerate(busy)]
    for load, index in sorted(unclaimed, reverse=True):
        if (load := min(load, surplus)) >= _LEAST_OTHER_LOAD:
            users[index][OTHER], surplus = load, surplus - load
    uses = []
    for core, shares, most in zip(cores, users, busy, strict=True):
        ours = [name for name, load in shares.items() if name != OTHER and load >= _LEAST_LOAD]
        user = max(ours, key=shares.__getitem__, default=OTHER)
        load = min(shares[user], most, 1.0)
        uses.append(CoreUse(core, user, load) if load >= _LEAST_LOAD else CoreUse(core))
    return uses


def _read_stat(path: str) -> tuple[int, int]:
    """Its ticks, and the CPU that it last ran on. Python's file objects would double the cost."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fields = os.read(descriptor, 2048).rpartition(b")")[2].split()
    finally:
        os.close(descriptor)
    return int(fields[11]) + int(fields[12]), int(fields[36])
