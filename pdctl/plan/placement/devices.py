"""Sharing out a host's devices, each with the cores and memory next to it."""

from collections import Counter
from collections.abc import Iterator, Mapping

from pdctl.errors import BadInputError
from pdctl.host.machine import Device, Host
from pdctl.plan.advice import OVERSUBSCRIBE, AdvisedError, set_in_roles, use_unified
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.sizes import RoleShape, accelerator_dtype, parallel_sizes, weight_bytes
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement.layout import (
    Cores,
    Placement,
    Rank,
    cpus_of,
    memory_node_of,
    ordered,
    split_evenly,
)
from pdctl.plan.placement.named_cores import Region, region_of
from pdctl.topology.schema import Role
from pdctl.units import GIB, format_cpu_list, format_size

Devices = tuple[Device, ...]
ASSUMED_DEVICE_BYTES = 24 * GIB  # only to pick a tensor-parallel size where the memory is unknown
_WEIGHT_SHARE = 0.75  # of a device; more would leave a KV cache for only a few requests
_PLENTY_OF_CORES = 4  # for each device


def divide_devices(inputs: PlanInputs, host: Host, notes: Notes) -> dict[Role, Devices]:
    """Each role's devices. Unless they run short, its half does not depend on the other's replicas."""
    devices, specs = _usable_devices(inputs, host), inputs.topology.roles
    named = {role: _named_devices(inputs, role, devices, host, notes) for role in specs}
    if not any(named.values()):
        devices = _without_small_ones(inputs, devices, notes)
    owned = {role: named[role] or devices for role in specs}
    if len(owned) == 1:
        return owned
    common = tuple(device for device in owned["prefill"] if device in owned["decode"])
    alone = {role: tuple(device for device in own if device not in common) for role, own in owned.items()}
    if listed := [role for role, spec in specs.items() if spec.devices and named[role]]:
        return {role: own if role in listed else alone[role] or own for role, own in owned.items()}
    if sum(map(bool, alone.values())) == 1:
        # One role names a part of what the other may use, and keeps it.
        return {role: alone[role] or common for role in specs}
    needs = {role: spec.fewest_ranks - len(alone[role]) for role, spec in specs.items()}
    cut, lowest, highest = len(common) // 2, needs["prefill"], len(common) - needs["decode"]
    if lowest <= highest:
        cut = min(max(cut, lowest), highest)
    shares: dict[Role, Devices] = {
        "prefill": alone["prefill"] + common[:cut],
        "decode": common[cut:] + alone["decode"],
    }
    # A role whose share is too small for one engine has to use the other's too.
    return {
        role: share if len(share) >= (specs[role].tensor_parallel or 1) else owned[role]
        for role, share in shares.items()
    }


def _usable_devices(inputs: PlanInputs, host: Host) -> Devices:
    """Detection has already left out those that an inherited mask, such as Slurm's, hides."""
    platform = inputs.platform
    devices = [device for device in host.devices if device.kind == platform.name]
    if not devices:
        raise BadInputError(
            f"the platform is {platform.name}, but this machine has no {platform.device_name} to use",
            "`pdctl detect` says why it left any out. Or use `platform: cpu`.",
        )
    return tuple(sorted(devices, key=lambda device: (device.numa_node or 0, device.index)))


def _without_small_ones(inputs: PlanInputs, devices: Devices, notes: Notes) -> Devices:
    """A workstation's display card would hold every engine to its own size."""
    largest = max(device.memory_bytes or 0 for device in devices)
    large = tuple(device for device in devices if 2 * (device.memory_bytes or largest) >= largest)
    needed = sum(spec.fewest_ranks for spec in inputs.topology.roles.values())
    if large == devices or len(large) < needed:
        return devices
    small = format_cpu_list(device.index for device in devices if device not in large)
    notes.choose(f"device {small}", "unused", "under half the memory of the largest; `devices` can name it")
    return large


def _named_devices(inputs: PlanInputs, role: Role, devices: Devices, host: Host, notes: Notes) -> Devices:
    spec = inputs.topology.roles[role]
    if spec.devices is None:
        region = region_of(inputs.topology, role, host, notes)
        nodes = {core.node for core in region.cores} if region.named and not region.exact else set()
        return tuple(device for device in devices if device.numa_node in nodes)
    if absent := set(spec.devices) - {device.index for device in devices}:
        problem = (
            f"{role} asks for device {format_cpu_list(absent)}, "
            f"but only {format_cpu_list(device.index for device in devices)} can be used here"
        )
        if inputs.topology.fallback != "split":
            raise BadInputError(problem, "Name what `pdctl detect` shows, or set `fallback: split`.")
        notes.warn(f"{problem}: splitting what there is")
        return ()
    return tuple(device for device in devices if device.index in spec.devices)


def candidate_shapes(
    inputs: PlanInputs, owned: Mapping[Role, Devices]
) -> Iterator[tuple[dict[Role, RoleShape], str]]:
    """The fewest ranks first: replicas scale better than tensor parallelism does."""
    specs, allowed = inputs.topology.roles, parallel_sizes(inputs)
    reason = "the fewest ranks that hold the model with room for KV, and replicas on the other devices"
    memories = [device.memory_bytes for own in owned.values() for device in own]
    if None in memories:
        reason += f", if each has {format_size(ASSUMED_DEVICE_BYTES)}"
    room = _WEIGHT_SHARE * min(memory or ASSUMED_DEVICE_BYTES for memory in memories)
    dtype = inputs.user.dtype or accelerator_dtype(inputs.model)
    sizes = [size for size in allowed if weight_bytes(inputs, dtype, size) <= room] or allowed[-1:]
    given = [spec.tensor_parallel for spec in specs.values() if spec.tensor_parallel]
    for wanted in sizes:
        shapes = {}
        for role, spec in specs.items():
            most = max(1, len(owned[role]) // (spec.replicas or 1))
            # Devices that are listed for a fixed number of replicas are all meant to be used.
            limit = most if spec.devices and spec.replicas else min(most, max([wanted, *given]))
            size = spec.tensor_parallel or max(size for size in allowed if size <= limit)
            shapes[role] = RoleShape(spec.replicas or max(1, len(owned[role]) // size), size)
        yield shapes, reason


def place_on_devices(
    inputs: PlanInputs,
    host: Host,
    owned: Mapping[Role, Devices],
    shapes: Mapping[Role, RoleShape],
    notes: Notes,
) -> tuple[list[Placement], Cores]:
    """The placements, and the proxy's core if there is one to spare."""
    used = {role: [own[i % len(own)] for i in range(shapes[role].ranks)] for role, own in owned.items()}
    users = Counter(device for devices in used.values() for device in devices)
    for role, shape in shapes.items():
        if shape.tensor_parallel > len(owned[role]):
            raise BadInputError(
                f"{role} has {count(len(owned[role]), 'device')} for tensor_parallel {shape.tensor_parallel}",
                "Lower `tensor_parallel`: each of an engine's ranks needs a device of its own.",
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
            span = range(replica * shape.tensor_parallel, (replica + 1) * shape.tensor_parallel)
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
