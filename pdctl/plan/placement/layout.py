"""Where each instance runs, from which the sizing of memory follows."""

from collections.abc import Iterable
from dataclasses import dataclass

from pdctl.host.machine import Core, Device, Host
from pdctl.plan.advice import Advice, AdvisedError
from pdctl.topology.schema import Role

Cores = tuple[Core, ...]
SHARING_FIX = "Or set `oversubscribe: true` to let them share."
_EFFICIENCY_SPEED = 0.5  # an E-core against a P-core


class DoesNotFitError(AdvisedError):
    """Too little memory for this attempt; another dtype or shape may do."""

    def __init__(self, message: str, advice: Iterable[Advice], short_bytes: int) -> None:
        super().__init__(message, *advice)
        self.short_bytes = short_bytes


@dataclass(frozen=True)
class Rank:
    memory_node: int
    cpus: tuple[int, ...] = ()  # one CPU of each core that it computes on
    device: Device | None = None


@dataclass(frozen=True)
class Placement:
    """One instance's share of the machine."""

    role: Role
    replica: int
    cpus: tuple[int, ...]
    ranks: tuple[Rank, ...]
    service_cpus: tuple[int, ...] = ()
    poll_cores: Cores = ()  # one for each rank's NIXL thread, or none

    @property
    def name(self) -> str:
        return f"{self.role}-{self.replica}"

    @property
    def rank_cpus(self) -> tuple[tuple[int, ...], ...]:
        return tuple(rank.cpus for rank in self.ranks if rank.cpus)

    @property
    def threads(self) -> int:
        return sum(map(len, self.rank_cpus))

    @property
    def devices(self) -> tuple[int, ...]:
        return tuple(rank.device.index for rank in self.ranks if rank.device)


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
