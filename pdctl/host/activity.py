"""The kernel's counts of what CPUs and processes have done. Two readings show what happened between them."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pdctl.host import sysfs
from pdctl.host.cgroups import Throttling, read_throttling
from pdctl.host.mounts import read_mounts
from pdctl.units import KIB

_TICK = 1 / os.sysconf("SC_CLK_TCK")


class CpuTime(NamedTuple):
    busy: float  # in processes
    stolen: float  # by the hypervisor


class ProcessTime(NamedTuple):
    name: str
    seconds: float
    cpu: int  # that it last ran on
    major_faults: int


class ThreadTime(NamedTuple):
    ran: float
    waited: float  # for a CPU


class Clock(NamedTuple):
    """In MHz."""

    current: float
    nominal: float  # what it should hold with all cores busy
    limit: float
    governor: str


@dataclass(frozen=True)
class Activity:
    """Times are in seconds. What the kernel does not show is left out."""

    cpus: dict[int, CpuTime]
    processes: dict[int, ProcessTime]  # all that this user can see
    # Of the watched processes, by pid.
    threads: dict[int, dict[int, ThreadTime]]
    throttling: dict[int, dict[str, Throttling]]  # by cgroup
    swapped_bytes: dict[int, int]


def read_activity(root: Path, watched: Collection[int]) -> Activity:
    proc, mounts = root / "proc", read_mounts(root)
    folders = {int(each.name): each for each in sysfs.children(proc) if each.name.isdecimal()}
    return Activity(
        cpus=read_cpu_times(root),
        processes={pid: found for pid, folder in folders.items() if (found := _process(folder))},
        threads={pid: _threads(proc / str(pid)) for pid in watched},
        throttling={pid: read_throttling(root, mounts, pid) for pid in watched},
        swapped_bytes={pid: _swapped(proc / str(pid)) for pid in watched},
    )


def busy_cpus(before: Mapping[int, CpuTime], after: Mapping[int, CpuTime], seconds: float) -> set[int]:
    """Those that spent at least so long in processes between the two readings."""
    return {cpu for cpu in before.keys() & after.keys() if after[cpu].busy - before[cpu].busy >= seconds}


def read_clocks(root: Path, cpus: Iterable[int]) -> list[Clock]:
    clocks = []
    for cpu in cpus:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        current, base, highest, limit = (
            (sysfs.read_int(folder / "cpufreq" / name) or 0) / 1000
            for name in ("scaling_cur_freq", "base_frequency", "cpuinfo_max_freq", "scaling_max_freq")
        )
        # The highest speed may be a boost that only a lone core reaches.
        nominal = base or sysfs.read_int(folder / "acpi_cppc/nominal_freq") or 0.6 * highest
        if current and nominal:
            clocks.append(Clock(current, nominal, limit, sysfs.read(folder / "cpufreq/scaling_governor")))
    return clocks


def read_cpu_times(root: Path = Path("/")) -> dict[int, CpuTime]:
    """By the CPU's number. psutil lists them by position, which differs once a CPU is offline."""
    cpus = {}
    for line in sysfs.read(root / "proc/stat").splitlines():
        with suppress(ValueError):  # as for the total, and the lines that are not about CPUs
            name, *ticks = line.split()[:9]
            user, nice, system, _idle, _io, _irq, _softirq, stolen = map(int, ticks)
            cpus[int(name.removeprefix("cpu"))] = CpuTime((user + nice + system) * _TICK, stolen * _TICK)
    return cpus


def _process(folder: Path) -> ProcessTime | None:
    head, _, rest = sysfs.read(folder / "stat").rpartition(")")
    with suppress(ValueError, IndexError):  # it has ended
        fields = rest.split()
        seconds = (int(fields[11]) + int(fields[12])) * _TICK
        return ProcessTime(head.partition("(")[2], seconds, int(fields[36]), int(fields[9]))
    return None


def _threads(folder: Path) -> dict[int, ThreadTime]:
    threads = {}
    for task in sysfs.children(folder / "task"):
        with suppress(ValueError):
            ran, waited, _ = map(int, sysfs.read(task / "schedstat").split())
            threads[int(task.name)] = ThreadTime(ran / 1e9, waited / 1e9)
    return threads


def _swapped(folder: Path) -> int:
    size = sysfs.read_fields(folder / "status").get("VmSwap", "")
    return (sysfs.to_int(size.removesuffix("kB")) or 0) * KIB
