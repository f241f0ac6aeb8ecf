"""Ordering and dividing physical cores."""

from collections.abc import Iterable
from itertools import groupby

from pdctl.host.machine import Core, Host

Cores = tuple[Core, ...]
_EFFICIENCY_SPEED = 0.5  # an E-core against a P-core


def cpus_of(cores: Iterable[Core]) -> tuple[int, ...]:
    return tuple(sorted({cpu for core in cores for cpu in core.cpus}))


def ordered(cores: Iterable[Core]) -> Cores:
    """Neighbours side by side, and fast cores first."""
    return tuple(
        sorted(cores, key=lambda core: (core.kind != "performance", core.socket, core.node, core.cpus))
    )


def speed(cores: Cores) -> float:
    """In P-cores."""
    return sum(1 if core.kind == "performance" else _EFFICIENCY_SPEED for core in cores)


def split_evenly(cores: Cores, groups: int) -> list[Cores]:
    """Even runs of cores. With too few, SMT siblings are parted first, and then CPUs are used again."""
    if len(cores) >= groups:
        return [cores[i * len(cores) // groups : (i + 1) * len(cores) // groups] for i in range(groups)]
    siblings = sorted(((place, cpu, core) for core in cores for place, cpu in enumerate(core.cpus)))
    threads = [Core((cpu,), core.socket, core.node, core.kind) for _, cpu, core in siblings]
    return [(threads[i % len(threads)],) for i in range(groups)]


def memory_node_of(host: Host, node_id: int) -> int:
    """The node itself, or the nearest one with memory."""
    with_memory = [node.id for node in host.nodes if node.memory_bytes]
    if node_id in with_memory or not with_memory:
        return node_id
    return min(with_memory, key=lambda other: (host.distance(node_id, other), abs(other - node_id)))


def domains(cores: Cores) -> list[Cores]:
    """The runs of ordered cores that one team may span: one NUMA node, and one kind."""
    return [tuple(run) for _, run in groupby(cores, lambda core: (core.kind, core.socket, core.node))]


def main_domains(cores: Cores) -> list[Cores]:
    """Those worth a rank each: not the slower kind, and not the sliver of a node that a cpuset leaves."""
    runs = domains(cores)
    best = max(runs, key=speed)
    return [run for run in runs if run[0].kind == best[0].kind and 2 * len(run) >= len(best)]
