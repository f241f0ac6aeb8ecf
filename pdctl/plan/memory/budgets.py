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
_STAGING_DEVICE_BYTES = 64 * MIB  # the connector gathers blocks there before it copies them


@dataclass
class Budget:
    name: str
    capacity: int
    fix: str  # how to get more of it
    weights: int = 0
    overhead: int = 0
    caches: Counter[Role] = field(default_factory=Counter)  # the KV caches in it, by role
    staging_files: int = 0
    is_device: bool = False
    is_tmpfs: bool = False
    taken: int = 0  # of a tmpfs, what other files hold; `capacity` leaves it out
    # An engine may fail unless this much stays free. Default caches leave it; else, a warning.
    reserves: Counter[str] = field(default_factory=Counter)  # by purpose
    # Only estimated, so default caches leave it as far as a useful context allows.
    headroom: Counter[str] = field(default_factory=Counter)

    @property
    def reserve(self) -> int:
        return self.reserves.total()

    def room(self, caches: Mapping[Role, int]) -> int:
        """What is left beside caches of these sizes."""
        kv_bytes = sum(caches[role] * number for role, number in self.caches.items())
        return self.capacity - self.weights - self.overhead - kv_bytes

    def add_cache(self, role: Role, overhead: int) -> None:
        self.overhead += overhead
        self.caches[role] += 1

    def add_rank(self, role: Role, needs: Footprint, overhead: int) -> None:
        self.add_cache(role, overhead + needs.activations)
        self.weights += needs.weights
        self.headroom.update(needs.headroom)

    def add_staging_file(self, least_bytes: int) -> None:
        self.overhead += least_bytes + POOL_HEADER_BYTES
        self.staging_files += 1


def list_budgets(
    inputs: PlanInputs,
    host: Host,
    placements: Sequence[Placement],
    footprints: Mapping[Role, Footprint],
    connector: KvConnector,
    staging_bytes: int,
) -> list[Budget]:
    """`staging_bytes`: the least that each prefill rank's staging file takes, if it has one."""
    nodes = {
        node.id: Budget(f"NUMA node {node.id}", node.available_bytes, "free some memory")
        for node in host.nodes
        if node.memory_bytes
    }
    cgroup = Budget("this cgroup", host.memory_limit_bytes or 0, "raise the container's memory limit")
    # vLLM looks at the limit only where it is below the node's memory.
    if inputs.on_cpu and any(cgroup.capacity < node.memory_bytes for node in host.nodes):
        purpose = "the checkpoint's page cache, which vLLM counts as used"
        cgroup.reserves[purpose] = checkpoint_bytes(inputs.model)
    devices: dict[int, Budget] = {}
    portions: list[Budget] = []
    shares, users = device_shares(inputs, placements), _device_users(placements)
    runtime = DEVICE_RUNTIME_BYTES + _STAGING_DEVICE_BYTES * connector.stages
    is_any_idle = len(users) < sum(device.kind == inputs.platform.name for device in host.devices)
    more_devices = "give each engine more devices" if is_any_idle else "use a machine with more devices"
    for placement in placements:
        needs = footprints[placement.role]
        for index, rank in enumerate(placement.ranks):
            processes = WORKER_BYTES + (0 if index else SERVICE_BYTES)
            processes += collective_bytes(inputs.on_cpu, len(placement.ranks), len(rank.cpus))
            for budget in filter(None, (nodes.get(rank.memory_node), cgroup)):
                if rank.device is None:
                    budget.add_rank(placement.role, needs, processes)
                elif connector.has_host_buffer:  # as large as the cache on the device
                    budget.add_cache(placement.role, processes)
                else:
                    budget.overhead += processes
                if staging_bytes and placement.role == "prefill":
                    budget.add_staging_file(staging_bytes)
            if (device := rank.device) and device.memory_bytes:
                fresh = Budget(f"device {device.index}", 0, more_devices, is_device=True)
                budget = devices.setdefault(device.index, fresh)
                share = shares[placement.name]
                # Given a cache's size, vLLM only checks that its share is free, and then takes what it needs.
                if has_own_size := inputs.topology.roles[placement.role].kv_cache:
                    share = max(share, DEVICE_SHARE / users[device.index])
                most = int(device.memory_bytes * max(share, DEVICE_SHARE))
                size = int(device.memory_bytes * share)
                budget.capacity = min(budget.capacity + size, most)
                budget.add_rank(placement.role, needs, runtime)
                if device_fraction(inputs.user.args[placement.role]) and not has_own_size:
                    # One that outgrew its share would keep its neighbour from restarting.
                    name = f"{placement.name}'s share of device {device.index}"
                    fix = "raise its gpu-memory-utilization"
                    portions.append(Budget(name, size, fix, is_device=True))
                    portions[-1].add_rank(placement.role, needs, runtime)
    budgets = [*devices.values(), *portions, *nodes.values(), *[cgroup] * bool(cgroup.capacity)]
    budgets += _tmpfs_budgets(inputs, host, placements, staging_bytes, has_pools=connector.keeps_pools)
    return [budget for budget in budgets if budget.overhead or budget.reserve]


def device_shares(inputs: PlanInputs, placements: Sequence[Placement]) -> dict[str, float]:
    """The fraction of each of its devices that an instance may use: the topology's, or else an even part."""
    users = _device_users(placements)
    shares = {}
    for placement in placements:
        if placement.devices:
            even = DEVICE_SHARE / max(users[device] for device in placement.devices)
            shares[placement.name] = device_fraction(inputs.user.args[placement.role]) or even
    return shares


def _device_users(placements: Sequence[Placement]) -> Counter[int]:
    return Counter(device for placement in placements for device in placement.devices)


def tmpfs_path(inputs: PlanInputs) -> str:
    return inputs.topology.transfer.tmpfs.path or DEFAULT_TMPFS


def _tmpfs_budgets(
    inputs: PlanInputs, host: Host, placements: Sequence[Placement], staging_bytes: int, *, has_pools: bool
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
        shm.reserves["vLLM's message queues"] = touched + LARGEST_QUEUE_BYTES
        if shm.capacity < LARGEST_QUEUE_BYTES and supports(inputs.engine.version, Feature.SHM_SPACE_CHECK):
            shm.overhead, shm.reserves = shm.overhead + shm.reserve, Counter()  # no engine could start
    if has_pools and (pools := holding(tmpfs_path(inputs))):
        for _ in range(sum(len(each.ranks) for each in placements if each.role == "prefill")):
            if staging_bytes:
                pools.add_staging_file(staging_bytes)
            else:
                pools.add_cache("prefill", POOL_HEADER_BYTES)
    return list(budgets.values())


def tmpfs_mount(inputs: PlanInputs, host: Host, pool_bytes: int) -> Mount:
    path = tmpfs_path(inputs)
    holder = host.filesystem_of(path)
    exists = path == DEFAULT_TMPFS or (holder is not None and holder.type == "tmpfs")
    # An engine that hangs may still map the pool of one that has been replaced. Unused room is free.
    return Mount(path, pool_bytes if exists else math.ceil(2 * pool_bytes / MIB) * MIB, exists)
