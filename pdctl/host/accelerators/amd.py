"""AMD GPUs. ROCm numbers them in the order of the KFD driver's nodes, which is not PCI order."""

from dataclasses import dataclass

from pdctl.host import sysfs
from pdctl.host.accelerators.bus import Bus, Function, render_node
from pdctl.host.machine import Device

# The gfx_target_version of Ryzen APUs.
_INTEGRATED = {90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110501, 110502, 110503}


@dataclass(frozen=True)
class _Agent:
    """What ROCm numbers: a card, or one partition of it."""

    card: Function
    device_file: str | None
    memory_bytes: int | None = None
    integrated: bool = False
    uuid: str = ""


def find(bus: Bus) -> list[Device]:
    cards = bus.driven_by([function for function in bus.functions if function.vendor == 0x1002], "amdgpu")
    if not cards:
        return []
    agents = _kfd_agents(bus, {card.address: card for card in cards})
    if agents is None:
        bus.notes.append("The KFD topology is missing, so AMD GPUs are assumed to be in PCI order.")
        agents = [_Agent(card, render_node(card)) for card in cards]
    agents = [
        agent
        for agent in agents
        if bus.granted(agent.card.address, "kfd", "kfd")
        and bus.granted(agent.card.address, agent.device_file, "dri/renderD*")
    ]
    devices = []
    for index, agent in enumerate(_after_rocr_mask(bus, agents)):
        card = agent.card
        if agent.integrated:  # it still takes up an index
            bus.skip(card.address, "it is an integrated GPU")
            continue
        name = sysfs.read(card.folder / "product_name") or f"AMD GPU {card.ids}"
        memory = agent.memory_bytes or sysfs.read_int(card.folder / "mem_info_vram_total")
        devices.append(Device("rocm", index, card.address, card.numa_node, name, memory))
    return bus.masked(
        devices, "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in bus.env else "CUDA_VISIBLE_DEVICES"
    )


def _kfd_agents(bus: Bus, cards: dict[str, Function]) -> list[_Agent] | None:
    nodes = sysfs.numbered(bus.root / "sys/class/kfd/kfd/topology/nodes", "")
    agents = []
    for folder in nodes.values():
        fields = sysfs.read_fields(folder / "properties", " ")  # unreadable where the GPU is not granted
        facts = {name: sysfs.to_int(value) or 0 for name, value in fields.items()}
        location = facts.get("location_id", 0)
        slot = f"{facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}"
        # A partition has its number in place of the PCI function.
        card = cards.get(f"{slot}.{location & 7}") or cards.get(f"{slot}.0")
        if card and facts.get("simd_count"):
            minor = facts.get("drm_render_minor")
            bank = sysfs.read_fields(folder / "mem_banks/0/properties", " ")
            agents.append(
                _Agent(
                    card,
                    device_file=f"dri/renderD{minor}" if minor else render_node(card),
                    memory_bytes=sysfs.to_int(bank.get("size_in_bytes", "")),
                    integrated=facts.get("gfx_target_version") in _INTEGRATED,
                    uuid=f"GPU-{facts.get('unique_id', 0):016x}",
                )
            )
    return agents if nodes else None


def _after_rocr_mask(bus: Bus, agents: list[_Agent]) -> list[_Agent]:
    """This mask acts below HIP, so what it leaves is numbered anew."""
    if "ROCR_VISIBLE_DEVICES" not in bus.env:
        return agents
    named = {name: agent for index, agent in enumerate(agents) for name in (str(index), agent.uuid) if name}
    words = dict.fromkeys(word.strip() for word in bus.env["ROCR_VISIBLE_DEVICES"].split(","))
    bus.notes.append("AMD GPUs are numbered within ROCR_VISIBLE_DEVICES.")
    return [named[word] for word in words if word in named]
