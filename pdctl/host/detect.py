"""Build a `Host` from /sys and /proc: the live ones, or a dump of another machine's."""

import os
import platform
import shutil
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from pdctl.errors import BadInputError, PdctlError
from pdctl.host import cpus, live, sysfs
from pdctl.host.accelerators import amd, ascend, intel, nvidia
from pdctl.host.accelerators.bus import Bus, scan
from pdctl.host.cgroups import read_limits
from pdctl.host.machine import Core, Device, Host, NumaNode
from pdctl.host.mounts import filesystems, read_mounts
from pdctl.host.nodes import read_nodes
from pdctl.units import format_cpu_list


def detect(root: Path | None = None) -> Host:
    """The machine dumped under `root`. For None, this one, as far as this process may use it."""
    if root is not None:
        return _read(_dump_top(root), is_live=False)
    if sys.platform != "linux":
        raise PdctlError(
            "pdctl runs engines on Linux only", "To plan for a Linux machine, pass --sysroot DIR."
        )
    return replace(
        _read(Path("/"), is_live=True),
        arch=platform.machine(),
        has_numactl=bool(shutil.which("numactl")),
        has_taskset=bool(shutil.which("taskset")),
        may_bind_memory=live.may_bind_memory(),
    )


def _dump_top(root: Path) -> Path:
    """`root`, or the one folder that an archive made inside it."""
    if not root.is_dir():
        raise BadInputError(f"--sysroot {root} is not a folder", "Unpack the dump, and name its folder.")
    for candidates in ([root], sysfs.children(root)):
        tops = [top for top in candidates if sysfs.children(top / "sys") or sysfs.children(top / "proc")]
        if len(tops) == 1:
            return tops[0]
    raise BadInputError(f"--sysroot {root} holds no sys/ or proc/", "Name the folder of one machine's dump.")


def _read(root: Path, *, is_live: bool) -> Host:
    info = sysfs.read_fields(root / "proc/cpuinfo")
    online = cpus.read_cpus(root, info)
    if not online:
        raise BadInputError(f"found no CPUs under {root}", "It needs sys/devices/system/cpu or proc/cpuinfo.")
    mounts = read_mounts(root)
    limits = read_limits(root, mounts)
    status = sysfs.read_fields(root / "proc/self/status")
    affinity = (
        frozenset(os.sched_getaffinity(0)) if is_live else sysfs.to_ids(status.get("Cpus_allowed_list", ""))
    )
    online_ids = frozenset(cpu.id for cpu in online)
    usable = _narrow(online_ids, affinity, limits.cpus)

    all_nodes = read_nodes(root, online_ids)
    with_memory = frozenset(node.id for node in all_nodes if node.memory_bytes)
    ours = _narrow(with_memory, sysfs.to_ids(status.get("Mems_allowed_list", "")), limits.memory_nodes)
    nodes = [_restrict(node, usable, has_memory=node.id in ours) for node in all_nodes]
    devices, device_notes = _accelerators(root, all_nodes, is_live=is_live)

    notes = []
    if usable != online_ids:
        notes.append(f"Only CPUs {format_cpu_list(usable)} of the {len(online)} online are allowed here.")
    if ours != with_memory:
        notes.append(f"Only the memory of nodes {format_cpu_list(ours)} is allowed here.")
    if not with_memory:
        notes.append("The size of the memory is unknown, since there is no meminfo.")
    if homeless := usable.difference(*(node.cpus for node in nodes)):
        notes.append(f"CPUs {format_cpu_list(homeless)} are in no NUMA node, and use another node's memory.")
    return Host(
        arch=cpus.architecture(root, info),
        cpu_model=cpus.model_name(info),
        flags=cpus.flags(info),
        cores=_cores([cpu for cpu in online if cpu.id in usable], nodes),
        nodes=tuple(nodes),
        devices=devices,
        filesystems=filesystems(mounts, sum(node.memory_bytes for node in all_nodes), live=is_live),
        memory_limit_bytes=limits.memory_bytes,
        cpu_quota=limits.cpu_quota,
        notes=(*notes, *device_notes),
    )


def _narrow(ids: frozenset[int], *restrictions: frozenset[int]) -> frozenset[int]:
    """A restriction that would leave nothing is absent or stale, and is ignored."""
    for restriction in restrictions:
        ids = ids & restriction or ids
    return ids


def _restrict(node: NumaNode, usable: frozenset[int], *, has_memory: bool) -> NumaNode:
    node = replace(node, cpus=tuple(cpu for cpu in node.cpus if cpu in usable))
    return node if has_memory else replace(node, memory_bytes=0, available_bytes=0)


def _cores(usable: list[cpus.Cpu], nodes: list[NumaNode]) -> tuple[Core, ...]:
    node_of = {cpu: node.id for node in nodes for cpu in node.cpus}
    node_of_socket = {cpu.socket: node_of[cpu.id] for cpu in reversed(usable) if cpu.id in node_of}
    any_node = next((node.id for node in nodes if node.memory_bytes), nodes[0].id)
    threads = defaultdict(list)
    for cpu in usable:
        threads[cpu.core].append(cpu)
    return tuple(
        Core(
            cpus=tuple(cpu.id for cpu in (first, *others)),
            socket=first.socket,
            node=node_of.get(first.id, node_of_socket.get(first.socket, any_node)),
            kind="efficiency" if first.efficient else "performance",
        )
        for first, *others in threads.values()
    )


def _accelerators(
    root: Path, nodes: list[NumaNode], *, is_live: bool
) -> tuple[tuple[Device, ...], list[str]]:
    ask_tool = live.ask_tool if is_live else lambda *_: ""
    bus = Bus(root, scan(root, nodes), is_live, os.environ if is_live else {}, ask_tool)
    devices = tuple(device for vendor in (nvidia, amd, intel, ascend) for device in vendor.find(bus))
    return devices, list(dict.fromkeys(bus.notes))
