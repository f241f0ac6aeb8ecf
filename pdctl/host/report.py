"""A `Host` as `pdctl detect` shows it: a tree, or JSON."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pdctl.host.machine import Core, Device, Host, NumaNode
from pdctl.units import format_cpu_list, format_size

_WIDTH = 80
# Those that decide which kernels and dtype vLLM can use.
_NOTABLE_FLAGS = (
    *("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16", "amx_int8"),
    *("asimd", "sve", "sve2", "bf16", "i8mm"),
)


@dataclass(frozen=True)
class _Branch:
    label: str
    children: Sequence["_Branch"] = field(default_factory=list)


def as_json(host: Host) -> dict[str, Any]:
    return {
        "arch": host.arch,
        "cpu_model": host.cpu_model,
        "sockets": len(host.sockets),
        "cores": len(host.cores),
        "cpus": len(host.cpus),
        "cpu_ids": host.cpus,
        "numa_nodes": [{**asdict(node), "distances": dict(node.distances)} for node in host.nodes],
        "physical_cores": [asdict(core) for core in host.cores],
        "devices": [asdict(device) for device in host.devices],
        "flags": sorted(host.flags),
        "memory_limit_bytes": host.memory_limit_bytes,
        "cpu_quota": host.cpu_quota,
        "tmpfs": [asdict(filesystem) for filesystem in host.filesystems if filesystem.type == "tmpfs"],
        "has_numactl": host.has_numactl,
        "has_taskset": host.has_taskset,
        "may_bind_memory": host.may_bind_memory,
        "notes": host.notes,
    }


def as_tree(host: Host) -> list[str]:
    with_cores = {core.node for core in host.cores}
    branches = [_socket(host, socket) for socket in host.sockets]
    branches += [_node(host, node, []) for node in host.nodes if node.id not in with_cores]
    branches += [_device(device) for device in host.devices if device.numa_node is None]
    counts = f"{_count(len(host.sockets), 'socket')}, {_count(len(host.cores), 'core')}"
    lines = [
        *_wrap(f"{host.cpu_model} ({host.arch}): {counts}, {_count(len(host.cpus), 'CPU')}"),
        *_draw(branches, ""),
        "",
    ]
    return lines + [line for fact in _facts(host) for line in _wrap(fact)]


def _socket(host: Host, socket: int) -> _Branch:
    cores = [core for core in host.cores if core.socket == socket]
    nodes = ((node, [core for core in cores if core.node == node.id]) for node in host.nodes)
    return _Branch(f"socket {socket}", [_node(host, node, own) for node, own in nodes if own])


def _node(host: Host, node: NumaNode, cores: list[Core]) -> _Branch:
    memory = f"{format_size(node.memory_bytes)}, {format_size(node.available_bytes)} available"
    label = f"node {node.id}: {memory if node.memory_bytes else 'no usable memory'}"
    is_hybrid = len({core.kind for core in host.cores}) > 1
    children = []
    for kind, noun in (("performance", "P-core" if is_hybrid else "core"), ("efficiency", "E-core")):
        if cpus := [cpu for core in cores if core.kind == kind for cpu in core.cpus]:
            count = _count(sum(core.kind == kind for core in cores), noun)
            children.append(_Branch(f"{count}: CPUs {format_cpu_list(cpus)}"))
    # A node that spans sockets is drawn under each, with its devices under the first.
    if not cores or cores[0] == next(core for core in host.cores if core.node == node.id):
        children += [_device(device) for device in host.devices if device.numa_node == node.id]
    if cores and len(host.nodes) > 1 and node.distances:
        children.append(_Branch(f"distance {_distances(node)}"))
    return _Branch(label if cores else f"{label}, no usable CPUs", children)


def _distances(node: NumaNode) -> str:
    others = [(other, distance) for other, distance in node.distances if other != node.id]
    return "; ".join(
        f"{level} to node {format_cpu_list(other for other, distance in others if distance == level)}"
        for level in sorted({distance for _, distance in others})
    )


def _device(device: Device) -> _Branch:
    details = (device.name, device.memory_bytes and format_size(device.memory_bytes), device.pci)
    return _Branch(f"{device.kind} {device.index}: {', '.join(str(part) for part in details if part)}")


def _facts(host: Host) -> Iterator[str]:
    notable = " ".join(flag for flag in _NOTABLE_FLAGS if flag in host.flags)
    yield f"instruction sets: {notable or 'none of AVX2, AVX-512, AMX, NEON and SVE'}"
    if host.memory_limit_bytes is not None:
        yield f"cgroup memory limit: {format_size(host.memory_limit_bytes)}"
    if host.cpu_quota is not None:
        yield f"cgroup CPU quota: {round(host.cpu_quota, 2):g} CPUs"
    shm = host.filesystem_of("/dev/shm")
    if shm and shm.size_bytes and shm.free_bytes is not None:
        yield f"/dev/shm: {format_size(shm.size_bytes)}, {format_size(shm.free_bytes)} free"
    for name, present in (("numactl", host.has_numactl), ("taskset", host.has_taskset)):
        if not present:
            yield f"note: {name} is not installed."
    if not host.may_bind_memory:
        yield "note: Memory can't be bound to a node here (in Docker: --cap-add SYS_NICE)."
    yield from (f"note: {note}" for note in host.notes)


def _draw(branches: Sequence[_Branch], indent: str) -> Iterator[str]:
    for index, branch in enumerate(branches, 1):
        joint, below = ("└─ ", "   ") if index == len(branches) else ("├─ ", "│  ")
        yield from _wrap(branch.label, indent + joint, indent + below + "  ")
        yield from _draw(branch.children, indent + below)


def _wrap(text: str, first: str = "", later: str = "  ") -> list[str]:
    # A long CPU list may break after any comma.
    spaced = " ".join(word.replace(",", ", ") if len(word) > 40 else word for word in text.split())
    return textwrap.wrap(
        spaced, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")
