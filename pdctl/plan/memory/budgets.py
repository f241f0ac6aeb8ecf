"""Everything that the engines' memory must fit into: nodes, devices, the cgroup and the tmpfs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pdctl.engine.versions import Feature, supports
from pdctl.host.machine import Host
from pdctl.plan.command.user_settings import device_fraction
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.shm import LARGEST_QUEUE_BYTES, collective_bytes, touched_queue_bytes
from pdctl.plan.memory.sizes import (
    POOL_HEADER_BYTES,
    SERVICE_BYTES,
    WORKER_BYTES,
    Footprint,
    checkpoint_bytes,
)
from pdctl.plan.placement.layout import Placement
from pdctl.plan.result import DEFAULT_TMPFS, Mount
from pdctl.topology.schema import Role
from pdctl.units import GIB, MIB

DEVICE_SHARE = 0.9  # of a device's memory, as in vLLM
DEVICE_RUNTIME_BYTES = GIB  # the driver's context, and captured graphs


@dataclass
class Budget:
    name: str
    capacity: int
    fix: str  # how to get more of it
    weights: int = 0
    overhead: int = 0
    caches: Counter[Role] = field(default_factory=Counter)  # the KV caches in it, by role
    is_device: bool = False
    is_tmpfs: bool = False
    taken: int = 0  # of a tmpfs, what other files hold; `capacity` leaves it out
    # vLLM may refuse to start unless this much stays free. Default caches leave it; else, a warning.
    reserve: int = 0
    reserved_for: str = ""

    def add_rank(self, role: Role, weights: int, overhead: int) -> None:
        self.weights += weights
        self.overhead += overhead
        self.caches[role] += 1


def list_budgets(
    inputs: PlanInputs,
    host: Host,
    placements: Sequence[Placement],
    footprints: Mapping[Role, Footprint],
    connector: KvConnector,
) -> list[Budget]:
    nodes = {
        node.id: Budget(f"NUMA node {node.id}", node.available_bytes, "free some memory")
        for node in host.nodes
        if node.memory_bytes
    }
    cgroup = Budget("this cgroup", host.memory_limit_bytes or 0, "raise the container's memory limit")
    # vLLM looks at the limit only where it is below the node's memory.
    if inputs.on_cpu and any(cgroup.capacity < node.memory_bytes for node in host.nodes):
        cgroup.reserve = checkpoint_bytes(inputs.model)
        cgroup.reserved_for = "the checkpoint's page cache, which vLLM counts as used"
    devices: dict[int, Budget] = {}
    portions: list[Budget] = []
    shares = device_shares(inputs, placements)
    for placement in placements:
        needs = footprints[placement.role]
        for index, rank in enumerate(placement.ranks):
            processes = WORKER_BYTES + (0 if index else SERVICE_BYTES)
            processes += collective_bytes(inputs.on_cpu, len(placement.ranks), len(rank.cpus))
            for budget in filter(None, (nodes.get(rank.memory_node), cgroup)):
                if rank.device is None:
                    budget.add_rank(placement.role, needs.weights, processes + needs.activations)
                elif connector.has_host_buffer:  # as large as the cache on the device
                    budget.add_rank(placement.role, 0, processes)
                else:
                    budget.overhead += processes
            if (device := rank.device) and device.memory_bytes:
                # Left open, the size is already the largest that the role's devices allow.
                is_set = inputs.topology.roles[placement.role].tensor_parallel
                fix = "raise `tensor_parallel`" if is_set else "give each engine more devices"
                fresh = Budget(f"device {device.index}", 0, fix, is_device=True)
                budget = devices.setdefault(device.index, fresh)
                share = shares[placement.name]
                most = int(device.memory_bytes * max(share, DEVICE_SHARE))
                size = int(device.memory_bytes * share)
                budget.capacity = min(budget.capacity + size, most)
                runtime = DEVICE_RUNTIME_BYTES + needs.activations
                budget.add_rank(placement.role, needs.weights, runtime)
                if device_fraction(inputs.user.args[placement.role]):
                    # One that outgrew its share would keep its neighbour from restarting.
                    name = f"{placement.name}'s share of device {device.index}"
                    fix = "raise its gpu-memory-utilization"
                    portions.append(Budget(name, size, fix, is_device=True))
                    portions[-1].add_rank(placement.role, needs.weights, runtime)
    budgets = [*devices.values(), *portions, *nodes.values(), *[cgroup] * bool(cgroup.capacity)]
    budgets += _tmpfs_budgets(inputs, host, placements, has_pools=connector.keeps_pools)
    return [budget for budget in budgets if budget.overhead or budget.reserve]


def device_shares(inputs: PlanInputs, placements: Sequence[Placement]) -> dict[str, float]:
    """The fraction of each of its devices that an instance may use: the topology's, or else an even part."""
    users = Counter(device for placement in placements for device in placement.devices)
    shares = {}
    for placement in placements:
        if placement.devices:
            even = DEVICE_SHARE / max(users[device] for device in placement.devices)
            shares[placement.name] = device_fraction(inputs.user.args[placement.role]) or even
    return shares


def tmpfs_path(inputs: PlanInputs) -> str:
    return inputs.topology.transfer.tmpfs.path or DEFAULT_TMPFS


def _tmpfs_budgets(
    inputs: PlanInputs, host: Host, placements: Sequence[Placement], *, has_pools: bool
) -> list[Budget]:
    """/dev/shm for vLLM's own use, and the tmpfs of the KV pools. They may be one and the same."""
    budgets: dict[str, Budget] = {}

    def holding(path: str) -> Budget | None:
        holder = host.filesystem_of(path)
        if holder is None or holder.type != "tmpfs":
            return None
        if (capacity := holder.size_bytes if holder.free_bytes is None else holder.free_bytes) is None:
            return None
        taken = (holder.size_bytes or capacity) - capacity
        return budgets.setdefault(holder.path, Budget(holder.path, capacity, "", is_tmpfs=True, taken=taken))

    touched = sum(touched_queue_bytes(inputs.on_cpu, len(each.ranks)) for each in placements)
    if touched and (shm := holding(DEFAULT_TMPFS)):
        shm.overhead = sum(collective_bytes(inputs.on_cpu, len(p.ranks), p.threads) for p in placements)
        shm.reserve, shm.reserved_for = touched + LARGEST_QUEUE_BYTES, "vLLM's message queues"
        if shm.capacity < LARGEST_QUEUE_BYTES and supports(inputs.engine.version, Feature.SHM_SPACE_CHECK):
            shm.overhead, shm.reserve = shm.overhead + shm.reserve, 0  # no engine could start
    if has_pools and (pools := holding(tmpfs_path(inputs))):
        for _ in range(sum(len(each.ranks) for each in placements if each.role == "prefill")):
            pools.add_rank("prefill", 0, POOL_HEADER_BYTES)
    return list(budgets.values())


def tmpfs_mount(inputs: PlanInputs, host: Host, pool_bytes: int) -> Mount:
    path = tmpfs_path(inputs)
    holder = host.filesystem_of(path)
    exists = path == DEFAULT_TMPFS or (holder is not None and holder.type == "tmpfs")
    # An engine that hangs may still map the pool of one that has been replaced. Unused room is free.
    return Mount(path, pool_bytes if exists else math.ceil(2 * pool_bytes / MIB) * MIB, exists)
