"""Intel GPUs. Level Zero numbers the discrete cards first, in PCI order.

The numbers count cards, not tiles, as they do under ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE.
"""

from pdctl.host import sysfs
from pdctl.host.accelerators.bus import DISPLAY, Bus, Function, render_node
from pdctl.host.machine import Device
from pdctl.units import GIB

_DISCRETE = {
    *range(0xE202, 0xE224),  # Battlemage
    *(*range(0x4F80, 0x4F89), *range(0x5690, 0x56C3)),  # Alchemist and Flex
    *(*range(0x0BD0, 0x0BDC), 0x0B69, 0x0B6E),  # Max
    *range(0x674C, 0x6751),  # Crescent Island
}
# Name and GiB. The A770 is sold with 8 or 16 GiB under one id.
_CARDS = {
    0xE20B: ("Arc B580", 12),
    0xE20C: ("Arc B570", 10),
    0xE211: ("Arc Pro B60", 24),
    0xE212: ("Arc Pro B50", 16),
    0xE223: ("Arc Pro B70", 32),
    0x56A0: ("Arc A770", 0),
    0x56A1: ("Arc A750", 8),
    0x56A5: ("Arc A380", 6),
    0x56C0: ("Data Center GPU Flex 170", 16),
    0x56C1: ("Data Center GPU Flex 140", 6),
    0x0BD5: ("Data Center GPU Max 1550", 128),
    0x0BDA: ("Data Center GPU Max 1100", 48),
}


def find(bus: Bus) -> list[Device]:
    cards = []
    for function in bus.functions:
        if function.vendor == 0x8086 and function.base_class == DISPLAY:
            if _is_discrete(function):
                cards.append(function)
            else:
                bus.skip(function.address, "it is an integrated GPU")
    devices: list[Device] = []
    for card in bus.driven_by(cards, "xe", "i915"):
        if not bus.granted(card.address, render_node(card), "dri/renderD*"):
            continue
        name, gibibytes = _CARDS.get(card.device, (f"GPU {card.ids}", 0))
        memory = _memory(card) or gibibytes * GIB or None
        devices.append(Device("xpu", len(devices), card.address, card.numa_node, f"Intel {name}", memory))
    return bus.masked(devices, "ZE_AFFINITY_MASK") if bus.env.get("ZE_AFFINITY_MASK") else devices


def _is_discrete(function: Function) -> bool:
    """A card newer than our table still sits behind a bridge, which an integrated GPU never does."""
    return function.device in _DISCRETE or function.address[-7:-5] != "00"


def _memory(card: Function) -> int:
    files = [
        *card.folder.glob("tile*/physical_vram_size_bytes"),
        *card.folder.glob("drm/card*/lmem_total_bytes"),
    ]
    return sum(sysfs.read_int(file, 0) or 0 for file in files)
