"""Everything that the engines' memory must fit into: nodes, devices, the cgroup and the tmpfs."""

import math
from collections import Counter
from collections.abc import Mapping

from pdctl.engine.versions import Feature, supports
from pdctl.host.machine import Host
from pdctl.plan.inputs.model_sizes import checkpoint_bytes
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.spare import unforked_processes
from pdctl.plan.memory.result import POOL_HEADER_BYTES, WORKER_BYTES, Budget, Footprint, service_bytes
from pdctl.plan.memory.shm import LARGEST_QUEUE_BYTES, collective_bytes, touched_queue_bytes
from pdctl.plan.placement.result import DEVICE_SHARE, Placed
from pdctl.plan.result import DEFAULT_TMPFS, Mount
from pdctl.topology.schema import Role
from pdctl.units import GIB, MIB

DEVICE_RUNTIME_BYTES = GIB  # the driver's context, and captured graphs
_STAGING_DEVICE_BYTES = 64 * MIB  # the connector gathers blocks there before it copies them


def list_budgets(
    placed: Placed, host: Host, footprints: Mapping[Role, Footprint], staging_bytes: int
) -> list[Budget]:
    """`staging_bytes`: the least that each prefill rank's staging file takes, if it has one."""
    inputs, connector, placements = placed.candidate.inputs, placed.candidate.connector, placed.placements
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
    users = placed.device_users
    runtime = DEVICE_RUNTIME_BYTES + _STAGING_DEVICE_BYTES * connector.stages
    is_any_idle = len(users) < sum(device.kind == inputs.platform.name for device in host.devices)
    more_devices = "give each engine more devices" if is_any_idle else "use a machine with more devices"
    for placement in placements:
        needs, shape = footprints[placement.role], placed.candidate.shapes[placement.role]
        env = placed.candidate.settings[placement.role].env
        waiting = unforked_processes(inputs, shape, env, (rank.memory_node for rank in placement.ranks))
        for budget in filter(None, (nodes.get(placement.ranks[0].memory_node), cgroup)):
            budget.reserves += {"the spares": waiting * WORKER_BYTES}
        for index, rank in enumerate(placement.ranks):
            processes = WORKER_BYTES + (0 if index else service_bytes(shape))
            processes += collective_bytes(inputs.on_cpu, shape, len(rank.cpus))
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
                share = placed.device_share(placement)
                # Given a cache's size, vLLM only checks that its share is free, and then takes what it needs.
                if has_own_size := inputs.roles[placement.role].kv_cache:
                    share = max(share, DEVICE_SHARE / users[device.index])
                most = int(device.memory_bytes * max(share, DEVICE_SHARE))
                size = int(device.memory_bytes * share)
                budget.capacity = min(budget.capacity + size, most)
                budget.add_rank(placement.role, needs, runtime)
                if (
                    placed.candidate.settings[placement.role].get("gpu-memory-utilization")
                    and not has_own_size
                ):
                    # One that outgrew its share would keep its neighbour from restarting.
                    name = f"{placement.name}'s share of device {device.index}"
                    fix = "raise its gpu-memory-utilization"
                    portions.append(Budget(name, size, fix, is_device=True))
                    portions[-1].add_rank(placement.role, needs, runtime)
    budgets = [*devices.values(), *portions, *nodes.values(), *[cgroup] * bool(cgroup.capacity)]
    budgets += _tmpfs_budgets(placed, host, staging_bytes)
    return [budget for budget in budgets if budget.overhead or budget.reserve]


def _tmpfs_budgets(placed: Placed, host: Host, staging_bytes: int) -> list[Budget]:
    """/dev/shm for vLLM's own use, and the tmpfs of the KV pools. They may be one and the same."""
    inputs, shapes, placements = placed.candidate.inputs, placed.candidate.shapes, placed.placements
    budgets: dict[str, Budget] = {}

    def holding(path: str) -> Budget | None:
        holder = host.filesystem_of(path)
        if holder is None or holder.type != "tmpfs":
            return None
        if (capacity := holder.size_bytes if holder.free_bytes is None else holder.free_bytes) is None:
            return None
        taken = (holder.size_bytes or capacity) - capacity
        return budgets.setdefault(holder.path, Budget(holder.path, capacity, "", is_tmpfs=True, taken=taken))

    touched = sum(touched_queue_bytes(inputs.on_cpu, shapes[each.role]) for each in placements)
    if touched and (shm := holding(DEFAULT_TMPFS)):
        shm.overhead = sum(collective_bytes(inputs.on_cpu, shapes[p.role], p.threads) for p in placements)
        shm.reserves["vLLM's message queues"] = touched + LARGEST_QUEUE_BYTES
        if shm.capacity < LARGEST_QUEUE_BYTES and supports(inputs.engine.version, Feature.SHM_SPACE_CHECK):
            shm.overhead, shm.reserves = shm.overhead + shm.reserve, Counter()  # no engine could start
    if placed.candidate.connector.keeps_pools and (pools := holding(inputs.tmpfs_path)):
        for _ in range(sum(len(each.ranks) for each in placements if each.role == "prefill")):
            if staging_bytes:
                pools.add_staging_file(staging_bytes)
            else:
                pools.add_cache("prefill", POOL_HEADER_BYTES)
    return list(budgets.values())


def tmpfs_mount(inputs: Inputs, host: Host, pool_bytes: int) -> Mount:
    path = inputs.tmpfs_path
    holder = host.filesystem_of(path)
    exists = path == DEFAULT_TMPFS or (holder is not None and holder.type == "tmpfs")
    # An engine that hangs may still map the pool of one that has been replaced. Unused room is free.
    return Mount(path, pool_bytes if exists else math.ceil(2 * pool_bytes / MIB) * MIB, exists)
