"""Each rank's device, with the cores and memory next to it."""

from collections import Counter
from collections.abc import Mapping

from pdctl.errors import BadInputError
from pdctl.host.machine import Device, Host
from pdctl.plan.advice import OVERSUBSCRIBE, AdvisedError, set_in_roles, use_unified
from pdctl.plan.candidates.cores import Cores, cpus_of, memory_node_of, ordered, split_evenly
from pdctl.plan.candidates.named_cores import Region, region_of
from pdctl.plan.candidates.role_devices import Devices
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement.result import Placement, Rank
from pdctl.plan.shape import RoleShape
from pdctl.topology.schema import Role
from pdctl.units import format_cpu_list

_PLENTY_OF_CORES = 4  # for each device


def place_on_devices(
    inputs: Inputs,
    host: Host,
    owned: Mapping[Role, Devices],
    shapes: Mapping[Role, RoleShape],
    notes: Notes,
) -> tuple[list[Placement], Cores]:
    """The placements, and the proxy's core if there is one to spare."""
    used = {role: [own[i % len(own)] for i in range(shapes[role].ranks)] for role, own in owned.items()}
    users = Counter(device for devices in used.values() for device in devices)
    for role, shape in shapes.items():
        if shape.engine_ranks > len(owned[role]):
            sizes = {"data_parallel": shape.data_parallel, "tensor_parallel": shape.tensor_parallel}
            sizes = {key: size for key, size in sizes.items() if size > 1}
            raise BadInputError(
                f"{role} has {count(len(owned[role]), 'device')} for "
                + " and ".join(f"{key} {size}" for key, size in sizes.items()),
                f"Lower `{'` or `'.join(sizes)}`: each of an engine's ranks needs a device of its own.",
            )
    if shared := format_cpu_list(device.index for device, number in users.items() if number > 1):
        if not inputs.may_share:
            others = {"replicas": None, "devices": None, "tensor_parallel": None}
            raise AdvisedError(
                f"{count(sum(users.values()), 'rank')} would run on "
                f"{count(len(users), inputs.platform.device_name)}, sharing device {shared}",
                set_in_roles("leave `replicas`, `tensor_parallel` and `devices` to pdctl", shapes, **others),
                use_unified(inputs.topology),
                OVERSUBSCRIBE,
            )
        notes.warn(f"several engines share device {shared}, so they will slow each other down")
    regions = {role: region_of(inputs.topology, role, host, notes) for role in used}
    # Idle devices keep their cores too, so that adding a replica moves no running one.
    roomy = len(host.cores) >= _PLENTY_OF_CORES * len(host.devices)
    claimed = {role: [*used[role], *owned[role][len(used[role]) :]] for role in used} if roomy else used
    groups, proxy = _nearby_cores(host, claimed, regions, notes)
    placements = []
    for role, shape in shapes.items():
        for replica in range(shape.replicas):
            span = range(replica * shape.engine_ranks, (replica + 1) * shape.engine_ranks)
            mine = sorted(((used[role][i], groups[role, i]) for i in span), key=lambda pair: pair[0].index)
            ranks = tuple(Rank(memory_node_of(host, group[0].node), device=device) for device, group in mine)
            placements.append(
                Placement(role, replica, cpus_of(core for _, group in mine for core in group), ranks)
            )
    return placements, proxy


def _nearby_cores(
    host: Host,
    used: Mapping[Role, list[Device]],
    regions: Mapping[Role, Region],
    notes: Notes,
) -> tuple[dict[tuple[Role, int], Cores], Cores]:
    """Each rank's cores: a part of those that its role names, or else of its device's node."""
    reserved = {cpu for region in regions.values() if region.exact for cpu in cpus_of(region.cores)}
    free = ordered(core for core in host.cores if reserved.isdisjoint(core.cpus)) or ordered(host.cores)
    groups: dict[tuple[Role, int], Cores] = {}
    claims: dict[Cores, list[tuple[Role, int]]] = {}
    for role, devices in used.items():
        region = regions[role]
        allowed = region.cores if region.exact else ordered(set(free).intersection(region.cores)) or free
        for i, device in enumerate(devices):
            near = allowed if region.exact else _closest(host, allowed, device)
            if device.numa_node is not None and all(core.node != device.numa_node for core in near):
                notes.warn(f"{role} runs on other cores than those next to device {device.index}")
            claims.setdefault(near, []).append((role, i))
    if any(len(cores) < len(claimants) for cores, claimants in claims.items()) and not reserved:
        claims = {free: [claimant for claimants in claims.values() for claimant in claimants]}
    claimed = {core for cores in claims for core in cores}
    proxy: Cores = tuple(core for core in free if core not in claimed)[:1]
    for cores, claimants in claims.items():
        fast = tuple(core for core in cores if core.kind == cores[0].kind)
        if not proxy and len(cores) >= _PLENTY_OF_CORES * len(claimants) and cores[-1] in free:
            proxy, cores = cores[-1:], cores[:-1]
            fast = tuple(core for core in fast if core not in proxy)
        shares = split_evenly(fast if len(fast) >= 2 * len(claimants) else cores, len(claimants))
        groups.update(zip(claimants, shares, strict=True))
    return groups, proxy


def _closest(host: Host, cores: Cores, device: Device) -> Cores:
    nodes = sorted({core.node for core in cores})
    if (home := device.numa_node) is None:
        node = nodes[device.index % len(nodes)]
    else:
        node = min(nodes, key=lambda node: (node != home, host.distance(home, node)))
    return tuple(core for core in cores if core.node == node)
