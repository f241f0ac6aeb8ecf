"""Ascend NPUs. CANN numbers the granted chips from 0, by physical id, which is not PCI order."""

import re

from pdctl.host import sysfs
from pdctl.host.accelerators.bus import PROCESSING_ACCELERATOR, Bus
from pdctl.host.machine import Device
from pdctl.units import MIB

_VENDORS = (0x19E5, 0x20C6, 0x203F, 0x20E9)
_NAMES = {0xD500: "310P", 0xD801: "910", 0xD802: "910B", 0xD803: "A3"}
# `npu-smi info` gives each chip two rows: the first has its name, the second its address and memory.
_CHIP = re.compile(
    r"^\| *\d+ +(\S+) *\|.*\n\|[\d ]+\| *([0-9A-F]{4}:[0-9A-F:.]{7}) *\|.*/ *(\d{1,9}) *\|", re.I | re.M
)


def find(bus: Bus) -> list[Device]:
    return bus.masked(_from_tool(bus) or _from_sysfs(bus), "ASCEND_RT_VISIBLE_DEVICES")


def _from_tool(bus: Bus) -> list[Device]:
    """Only the tool knows the memory, and that a 310P Duo has two chips at one address."""
    return [
        Device(
            "ascend", index, pci.lower(), bus.node_of(pci.lower()), f"Ascend {name}", int(size) * MIB or None
        )
        for index, (name, pci, size) in enumerate(_CHIP.findall(bus.ask_tool("npu-smi", "info")))
    ]


def _from_sysfs(bus: Bus) -> list[Device]:
    functions = [f for f in bus.functions if f.vendor in _VENDORS and f.base_class == PROCESSING_ACCELERATOR]
    chips = bus.driven_by(functions, "devdrv_device_driver")
    ids = {chip: sysfs.read_int(chip.folder / "dev_id") for chip in chips}
    if None in ids.values():
        bus.notes.append("Neither dev_id nor npu-smi can be read, so NPUs are assumed to be in PCI order.")
        ids = {chip: index for index, chip in enumerate(chips)}
    chips.sort(key=lambda chip: ids[chip] or 0)
    granted = [chip for chip in chips if bus.granted(chip.address, f"davinci{ids[chip]}", "davinci[0-9]*")]
    return [
        Device("ascend", index, chip.address, chip.numa_node, f"Ascend {_NAMES.get(chip.device, chip.ids)}")
        for index, chip in enumerate(granted)
    ]
