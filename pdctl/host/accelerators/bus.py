"""The PCI devices that could be accelerators, and what the vendors' modules share."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pdctl.host import sysfs
from pdctl.host.machine import Device, NumaNode

DISPLAY, PROCESSING_ACCELERATOR = 0x03, 0x12


@dataclass(frozen=True)
class Function:
    address: str
    folder: Path
    vendor: int
    device: int
    base_class: int
    driver: str
    numa_node: int | None

    @property
    def ids(self) -> str:
        return f"{self.vendor:04x}:{self.device:04x}"


@dataclass(frozen=True)
class Bus:
    root: Path
    functions: Sequence[Function]
    live: bool
    env: Mapping[str, str]  # empty for a dump
    ask_tool: Callable[..., str]  # answers nothing for a dump
    notes: list[str] = field(default_factory=list)

    def driven_by(self, functions: Sequence[Function], *drivers: str) -> list[Function]:
        for function in functions:
            if function.driver not in drivers:
                state = f"is bound to {function.driver}" if function.driver else "has no driver"
                self.skip(function.address, f"{function.ids} {state}, and needs {' or '.join(drivers)}")
        return [function for function in functions if function.driver in drivers]

    def granted(self, address: str, device_file: str | None, family: str) -> bool:
        """Whether we may open a device. A container's sysfs shows the host's devices, granted or not.

        A dump is judged only if it has files of that `family` (a pattern under /dev).
        """
        dev = self.root / "dev"
        if device_file is None or not (self.live or any(dev.glob(family))):
            return True
        if not os.access(dev / device_file, os.F_OK):
            self.skip(address, f"/dev/{device_file} is missing; in a container, pass the device in")
        elif self.live and not os.access(dev / device_file, os.R_OK | os.W_OK):
            self.skip(address, f"/dev/{device_file} may not be opened; join the group that owns it")
        else:
            return True
        return False

    def masked(self, devices: list[Device], variable: str, aliases: Mapping[str, int] = {}) -> list[Device]:
        """Those that an inherited mask, such as a job scheduler's, leaves to us. They keep their indexes."""
        if variable not in self.env or not devices:
            return devices
        wanted = set()
        for word in filter(None, (word.strip() for word in self.env[variable].split(","))):
            wanted.add(sysfs.to_int(word.partition(".")[0]))
            wanted.update(index for alias, index in aliases.items() if alias.startswith(word))
        kept = [device for device in devices if device.index in wanted]
        if len(kept) < len(devices):
            self.notes.append(f"{variable} hides {len(devices) - len(kept)} of {len(devices)} devices.")
        return kept

    def node_of(self, address: str) -> int | None:
        return next((function.numa_node for function in self.functions if function.address == address), None)

    def skip(self, address: str, reason: str) -> None:
        self.notes.append(f"{address} is not used: {reason}.")


def scan(root: Path, nodes: Sequence[NumaNode]) -> list[Function]:
    """Display controllers and processing accelerators, in PCI order."""
    functions = []
    for folder in sysfs.children(root / "sys/bus/pci/devices"):
        base_class = (sysfs.read_int(folder / "class", 16) or 0) >> 16
        if base_class in (DISPLAY, PROCESSING_ACCELERATOR):
            vendor, device = (sysfs.read_int(folder / name, 16) or 0 for name in ("vendor", "device"))
            functions.append(
                Function(
                    folder.name, folder, vendor, device, base_class, _driver(folder), _node(folder, nodes)
                )
            )
    return sorted(functions, key=lambda function: (len(function.address), function.address))


def _driver(folder: Path) -> str:
    try:
        return (folder / "driver").readlink().name
    except OSError:
        return sysfs.read_fields(folder / "uevent", "=").get("DRIVER", "")


def _node(folder: Path, nodes: Sequence[NumaNode]) -> int | None:
    """Firmware often says -1. The local CPUs then name the node, if they all lie in one."""
    stated = sysfs.read_int(folder / "numa_node")
    if any(node.id == stated for node in nodes):
        return stated
    local = sysfs.read_ids(folder, "local_cpulist", "local_cpus")
    near = [node.id for node in nodes if node.cpus and (not local or local.intersection(node.cpus))]
    return near[0] if len(near) == 1 else None


def render_node(function: Function) -> str | None:
    """The file under /dev through which a DRM device computes."""
    return next((f"dri/renderD{minor}" for minor in sysfs.numbered(function.folder / "drm", "renderD")), None)
