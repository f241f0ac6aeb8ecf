"""Dividing a host's devices between the roles."""

from pdctl.errors import BadInputError
from pdctl.host.machine import Device, Host
from pdctl.plan.candidates.named_cores import region_of
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role
from pdctl.units import format_cpu_list

Devices = tuple[Device, ...]


def divide_devices(inputs: Inputs, host: Host, notes: Notes) -> dict[Role, Devices]:
    """Each role's devices. Unless they run short, its half does not depend on the other's replicas."""
    devices, specs = _usable_devices(inputs, host), inputs.roles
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
    cut = inputs.prefill_devices or len(common) // 2
    lowest, highest = needs["prefill"], len(common) - needs["decode"]
    if lowest <= highest:
        cut = min(max(cut, lowest), highest)
    shares: dict[Role, Devices] = {
        "prefill": alone["prefill"] + common[:cut],
        "decode": common[cut:] + alone["decode"],
    }
    # A role whose share is too small for one engine has to use the other's too.
    return {
        role: share if len(share) >= specs[role].fewest_ranks // (specs[role].replicas or 1) else owned[role]
        for role, share in shares.items()
    }


def _usable_devices(inputs: Inputs, host: Host) -> Devices:
    """Detection has already left out those that an inherited mask, such as Slurm's, hides."""
    platform = inputs.platform
    devices = [device for device in host.devices if device.kind == platform.name]
    if not devices:
        raise BadInputError(
            f"the platform is {platform.name}, but this machine has no {platform.device_name} to use",
            "`pdctl detect` says why it left any out. Or use `platform: cpu`.",
        )
    return tuple(sorted(devices, key=lambda device: (device.numa_node or 0, device.index)))


def _without_small_ones(inputs: Inputs, devices: Devices, notes: Notes) -> Devices:
    """A workstation's display card would hold every engine to its own size."""
    largest = max(device.memory_bytes or 0 for device in devices)
    large = tuple(device for device in devices if 2 * (device.memory_bytes or largest) >= largest)
    needed = sum(spec.fewest_ranks for spec in inputs.roles.values())
    if large == devices or len(large) < needed:
        return devices
    small = format_cpu_list(device.index for device in devices if device not in large)
    notes.choose(f"device {small}", "unused", "under half the memory of the largest; `devices` can name it")
    return large


def _named_devices(inputs: Inputs, role: Role, devices: Devices, host: Host, notes: Notes) -> Devices:
    spec = inputs.roles[role]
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
