"""NVIDIA GPUs, in PCI order, which is CUDA's under CUDA_DEVICE_ORDER=PCI_BUS_ID."""

import re

from pdctl.host import sysfs
from pdctl.host.accelerators.bus import DISPLAY, Bus
from pdctl.host.machine import Device
from pdctl.units import GIB, MIB

# Name and GiB, for when nvidia-smi can't be asked.
_CARDS = {
    0x15F8: ("Tesla P100", 16),
    0x1EB8: ("Tesla T4", 15),
    0x20B0: ("A100", 40),
    0x20B2: ("A100", 80),
    0x20B5: ("A100", 80),
    0x20F1: ("A100", 40),
    0x2204: ("GeForce RTX 3090", 24),
    0x2330: ("H100", 79),
    0x2331: ("H100", 79),
    0x2335: ("H200", 140),
    0x2684: ("GeForce RTX 4090", 24),
    0x26B9: ("L40S", 44),
    0x27B8: ("L4", 22),
    0x2B85: ("GeForce RTX 5090", 32),
}
_QUERY = ("--query-gpu=pci.bus_id,uuid,memory.total,name", "--format=csv,noheader,nounits")
_ROW = re.compile(r"^(?:0000)?([0-9A-F]{4,8}:[0-9A-F:.]{7}|\[[^,]*\]), ([^,]*), ([^,]*), (.*)$", re.I | re.M)


def find(bus: Bus) -> list[Device]:
    """nvidia-smi lists just the granted GPUs, and also those of WSL and sandboxes, which sysfs lacks."""
    devices: list[Device] = []
    uuids = {}
    for address, uuid, mebibytes, name in _ROW.findall(bus.ask_tool("nvidia-smi", *_QUERY)):
        memory = (sysfs.to_int(mebibytes) or 0) * MIB or None
        uuids[uuid] = len(devices)
        pci = "" if address.startswith("[") else address.lower()
        devices.append(Device("cuda", len(devices), pci, bus.node_of(pci), name.strip(), memory))
    if not devices:
        devices, uuids = _from_sysfs(bus)
    if "MIG-" in bus.env.get("CUDA_VISIBLE_DEVICES", ""):
        bus.notes.append("CUDA_VISIBLE_DEVICES names MIG instances, and pdctl places on whole GPUs only.")
    return bus.masked(devices, "CUDA_VISIBLE_DEVICES", uuids)


def _from_sysfs(bus: Bus) -> tuple[list[Device], dict[str, int]]:
    cards = [card for card in bus.functions if card.vendor == 0x10DE and card.base_class == DISPLAY]
    devices: list[Device] = []
    uuids = {}
    for card in bus.driven_by(cards, "nvidia"):
        facts = sysfs.read_fields(bus.root / "proc/driver/nvidia/gpus" / card.address / "information")
        minor = facts.get("Device Minor")
        if bus.granted(card.address, f"nvidia{minor}" if minor else "nvidiactl", "nvidia*"):
            name, gibibytes = _CARDS.get(card.device, (f"GPU {card.ids}", 0))
            name = facts.get("Model") or f"NVIDIA {name}"
            uuids[facts.get("GPU UUID", "")] = len(devices)
            devices.append(
                Device("cuda", len(devices), card.address, card.numa_node, name, gibibytes * GIB or None)
            )
    return devices, uuids
