"""A machine, as far as this process may use it."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

DeviceKind = Literal["xpu", "cuda", "rocm", "ascend"]
_FARTHEST = 255  # in ACPI's table of distances


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # its usable SMT siblings
    socket: int
    node: int
    kind: Literal["performance", "efficiency"] = "performance"


@dataclass(frozen=True)
class NumaNode:
    id: int
    cpus: tuple[int, ...]  # empty on a memory-only node
    memory_bytes: int  # 0 on a node whose memory is absent or not ours
    available_bytes: int  # free, or reclaimable
    distances: tuple[tuple[int, int], ...] = ()  # (other node's id, distance)


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    index: int  # in its runtime's own order
    pci: str
    numa_node: int | None
    name: str = ""
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Filesystem:
    path: str
    type: str
    size_bytes: int | None = None  # known for a tmpfs
    free_bytes: int | None = None


@dataclass(frozen=True)
class Host:
    arch: str  # x86_64, aarch64, ...
    cpu_model: str
    flags: frozenset[str]  # as in /proc/cpuinfo
    cores: tuple[Core, ...]
    nodes: tuple[NumaNode, ...]
    devices: tuple[Device, ...] = ()
    filesystems: tuple[Filesystem, ...] = ()
    memory_limit_bytes: int | None = None  # the cgroup's
    cpu_quota: float | None = None  # the cgroup's, in CPUs
    has_numactl: bool = True
    has_taskset: bool = True
    may_bind_memory: bool = True  # containers often forbid set_mempolicy
    notes: tuple[str, ...] = ()  # what detection had to assume

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(cpu for core in self.cores for cpu in core.cpus))

    @property
    def sockets(self) -> tuple[int, ...]:
        return tuple(sorted({core.socket for core in self.cores}))

    def distance(self, node_id: int, other_id: int) -> int:
        """Between two NUMA nodes. One that is not known is the farthest."""
        distances = next((node.distances for node in self.nodes if node.id == node_id), ())
        return dict(distances).get(other_id, _FARTHEST)

    def filesystem_of(self, path: str) -> Filesystem | None:
        """The filesystem that holds the absolute `path`. Of two at one place, the later covers the other."""
        holders = [fs for fs in self.filesystems if PurePosixPath(path).is_relative_to(fs.path)]
        return max(reversed(holders), key=lambda fs: len(fs.path), default=None)
