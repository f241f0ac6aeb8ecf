"""What engines take of the machine, and so which of two plans' engines can run side by side."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from pdctl.plan.memory.result import WORKER_BYTES
from pdctl.plan.result import Instance

MEMORY, TMPFS = "the machine's memory", "the tmpfs"
_CPU = "CPU"


def node_memory(node: int) -> str:
    return f"the memory of NUMA node {node}"


def device_memory(device: int) -> str:
    return f"the memory of device {device}"


@dataclass(frozen=True)
class Room:
    """Resources are named as a refusal names them."""

    weights: Mapping[str, int] = field(default_factory=dict)  # a model's bytes, by fingerprint
    limits: Counter[str] = field(default_factory=Counter)

    def holding(self, *layouts: Iterable[Instance]) -> "Room":
        """The planner has found that each of these fits, and it knows more than the estimate here does."""
        limits = self.limits.copy()
        for instances in layouts:
            limits |= self.taken_by(instances)
        return replace(self, limits=limits)

    def taken_by(self, instances: Iterable[Instance]) -> Counter[str]:
        taken: Counter[str] = Counter()
        for each in instances:
            taken.update(f"{_CPU} {cpu}" for cpu in each.cpus)
            taken.update(f"port {port}" for port in (each.port, *each.side_ports))
            nodes = each.rank_nodes or each.memory_nodes[:1]
            weights = self.weights.get(each.fingerprint, 0) * each.data_parallel // len(nodes)
            rank_bytes = weights + each.kv_cache_bytes
            taken.update({device_memory(device): rank_bytes for device in each.devices})
            for node in nodes:
                host_bytes = WORKER_BYTES + (0 if each.devices else rank_bytes)
                taken.update({node_memory(node): host_bytes, MEMORY: host_bytes})
                taken[TMPFS] += each.kv_cache_bytes * each.has_pool
        return taken

    def lacks(self, instance: Instance, taken: Counter[str], *, may_share_cpus: bool = False) -> str | None:
        """The first resource that is too small for this engine beside what is `taken`."""
        for name, amount in self.taken_by([instance]).items():
            is_shared = may_share_cpus and name.startswith(_CPU)
            if taken[name] and taken[name] + amount > self.limits[name] and not is_shared:
                return name
        return None

    def has_successor(self, old: Instance, wanted: Iterable[Instance], *, may_share_cpus: bool) -> bool:
        """Whether a wanted engine can start while this one serves. Its own replacement can't."""
        taken = self.taken_by([old])
        others = (each for each in wanted if each.name != old.name)
        return any(not self.lacks(each, taken, may_share_cpus=may_share_cpus) for each in others)
