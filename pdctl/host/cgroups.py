"""What the control groups of a process allow, under cgroup v1, v2 or both."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pdctl.host import sysfs
from pdctl.host.mounts import MountEntry

_UNLIMITED = 2**60  # v1 writes "no limit" as a huge number
_USUAL_MOUNTS = [
    MountEntry("/sys/fs/cgroup", "cgroup2", ()),
    *(MountEntry(f"/sys/fs/cgroup/{name}", "cgroup", (name,)) for name in ("cpuset", "cpu", "memory")),
    MountEntry("/sys/fs/cgroup/cpu,cpuacct", "cgroup", ("cpu",)),
]


@dataclass(frozen=True)
class Limits:
    cpus: frozenset[int]  # empty: no restriction
    memory_nodes: frozenset[int]  # the same
    memory_bytes: int | None
    cpu_quota: float | None


class Throttling(NamedTuple):
    seconds: float  # so far, summed over the CPUs
    quota: float | None


def read_limits(root: Path, mounts: list[MountEntry]) -> Limits:
    """The tightest limits of the process's groups and of their ancestors."""
    cpusets, memories, cpus = (_groups(root, mounts, name) for name in ("cpuset", "memory", "cpu"))
    sizes = (
        sysfs.read_int(group / name)
        for group in memories
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
    )
    return Limits(
        cpus=_cpuset(cpusets, "cpus"),
        memory_nodes=_cpuset(cpusets, "mems"),
        memory_bytes=min((size for size in sizes if size and 0 < size < _UNLIMITED), default=None),
        cpu_quota=min(filter(None, map(_quota, cpus)), default=None),
    )


def read_throttling(root: Path, mounts: list[MountEntry], pid: int) -> dict[str, Throttling]:
    """Of each group that the process is in, and of their ancestors."""
    found = {}
    for group in _groups(root, mounts, "cpu", str(pid)):
        if stat := sysfs.read_fields(group / "cpu.stat", " "):
            v1, v2 = (sysfs.to_int(stat.get(name, "")) or 0 for name in ("throttled_time", "throttled_usec"))
            found[f"/{group.relative_to(root)}"] = Throttling(v1 / 1e9 + v2 / 1e6, _quota(group))
    return found


def _groups(root: Path, mounts: list[MountEntry], controller: str, process: str = "self") -> list[Path]:
    """The folders that may hold this controller's limits, the innermost first."""
    mounts = [mount for mount in mounts if mount.type in ("cgroup", "cgroup2", "cpuset")] or _USUAL_MOUNTS
    memberships = {}
    for line in sysfs.read(root / f"proc/{process}/cgroup").splitlines():
        if line.count(":") >= 2:
            _, controllers, group = line.split(":", 2)
            memberships.update(dict.fromkeys(controllers.split(","), group))
    cpuset = sysfs.read(root / f"proc/{process}/cpuset")
    folders = []
    for mount in mounts:
        if mount.type == "cgroup2":
            group = memberships.get("", cpuset)
        elif controller in (mount.type, *mount.options):
            group = memberships.get(controller, cpuset if controller == "cpuset" else "")
        else:
            continue
        path = PurePosixPath("/", group)
        # A container mounts only its own part of the tree.
        parts = path.relative_to(mount.subtree if path.is_relative_to(mount.subtree) else path.root).parts
        if ".." not in parts:
            top = root / mount.path.lstrip("/")
            folders += [top.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]
    return folders


def _cpuset(groups: list[Path], what: str) -> frozenset[int]:
    names = (f"cpuset.{what}.effective", f"cpuset.{what}", what)
    return next(filter(None, (sysfs.read_ids(group, *names) for group in groups)), frozenset())


def _quota(group: Path) -> float | None:
    words = sysfs.read(group / "cpu.max").split()
    if len(words) != 2:
        words = [sysfs.read(group / "cpu.cfs_quota_us"), sysfs.read(group / "cpu.cfs_period_us")]
    quota, period = (sysfs.to_int(word) or 0 for word in words)
    return quota / period if quota > 0 and period > 0 else None
