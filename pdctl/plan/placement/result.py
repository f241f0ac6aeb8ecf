"""Where each instance runs, from which the sizing of memory follows."""

from collections import Counter
from dataclasses import dataclass

from pdctl.host.machine import Device
from pdctl.plan.candidates.cores import Cores
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role

DEVICE_SHARE = 0.9  # of a device's memory, as in vLLM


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


@dataclass(frozen=True)
class Placed:
    candidate: Candidate
    placements: tuple[Placement, ...]  # none where the host is not known
    proxy: Cores  # empty where the machine can't afford it one
    notes: Notes

    def of(self, role: Role) -> list[Placement]:
        return [placement for placement in self.placements if placement.role == role]

    def cores(self, role: Role) -> int | None:
        """The fewest that one scheduler's step computes on, where that is known."""
        return min(
            (each.threads // self.candidate.shapes[role].data_parallel for each in self.of(role)),
            default=None,
        )

    @property
    def device_users(self) -> Counter[int]:
        return Counter(device for placement in self.placements for device in placement.devices)

    def device_share(self, placement: Placement) -> float:
        """The fraction of each of its devices that an engine may use: the topology's, or an even part."""
        even = DEVICE_SHARE / max(map(self.device_users.__getitem__, placement.devices))
        return float(self.candidate.settings[placement.role].get("gpu-memory-utilization") or even)

    @property
    def shared_cpus(self) -> set[int]:
        """The CPUs of every physical core that serves two engines, or two ranks."""
        host = self.candidate.inputs.host
        core_of = {cpu: core.cpus for core in (host.cores if host else ()) for cpu in core.cpus}
        engines = Counter(core for each in self.placements for core in {core_of[cpu] for cpu in each.cpus})
        threads = Counter(core_of[cpu] for each in self.placements for cpus in each.rank_cpus for cpu in cpus)
        return {cpu for core in engines if max(engines[core], threads[core]) > 1 for cpu in core}
