"""NUMA nodes: their CPUs, memory and distances."""

import re
from pathlib import Path

from pdctl.host import sysfs
from pdctl.host.machine import NumaNode
from pdctl.units import KIB

_NODE_FOLDER = "sys/devices/system/node"


def read_nodes(root: Path, cpus: frozenset[int]) -> list[NumaNode]:
    """Every online node, with those of `cpus` that it has. A kernel without NUMA gives one node."""
    folders = sysfs.numbered(root / _NODE_FOLDER, "node")
    online = sysfs.read_ids(root / _NODE_FOLDER, "online")
    folders = {node: folder for node, folder in folders.items() if node in online} or folders
    machine = _meminfo(root / "proc/meminfo")
    if not folders:
        return [NumaNode(0, tuple(sorted(cpus)), machine.get("MemTotal", 0), _available(machine), ((0, 10),))]
    nodes = []
    unclaimed = set(cpus)  # faulty firmware gives the same CPUs to several nodes
    for node, folder in folders.items():
        own = sysfs.read_ids(folder, "cpumap", "cpulist") & unclaimed
        unclaimed -= own
        memory = _meminfo(folder / "meminfo") or {
            name: size // len(folders) for name, size in machine.items()
        }
        total, available = memory.get("MemTotal", 0), _available(memory)
        if total == machine.get("MemTotal") and "MemAvailable" in machine:
            available = machine["MemAvailable"]  # the kernel's own estimate is better than ours
        distances = _distances(folder, list(folders))
        nodes.append(NumaNode(node, tuple(sorted(own)), total, min(available, total), distances))
    return nodes


def _meminfo(path: Path) -> dict[str, int]:
    return {name: int(size) * KIB for name, size in re.findall(r"(\S+): +([0-9]{1,20}) kB", sysfs.read(path))}


def _available(memory: dict[str, int]) -> int:
    if "MemAvailable" in memory:
        return memory["MemAvailable"]
    if "MemFree" not in memory:
        return memory.get("MemTotal", 0)
    if "Inactive(file)" in memory:
        cache = memory["Inactive(file)"] + memory.get("Active(file)", 0)
    else:
        cache = max(0, memory.get("FilePages", memory.get("Cached", 0)) - memory.get("Shmem", 0))
    return memory["MemFree"] + cache + memory.get("SReclaimable", 0)


def _distances(folder: Path, ids: list[int]) -> tuple[tuple[int, int], ...]:
    """The row has one entry for each online node, or on old kernels for each possible id."""
    row = [sysfs.to_int(word) or 0 for word in sysfs.read(folder / "distance").split()]
    if len(row) == len(ids):
        return tuple(zip(ids, row, strict=True))
    return tuple((node, row[node]) for node in ids) if len(row) > max(ids) else ()
