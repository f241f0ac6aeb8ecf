"""The interface that each platform fills in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.topology.schema import PlatformName, Role


@dataclass(frozen=True)
class Default:
    """A flag or a variable that the topology may override."""

    name: str
    value: Any
    reason: str


@dataclass(frozen=True)
class DeviceTransports:
    """UCX's names for reaching a device's memory."""

    buffer: str  # NIXL's kv_buffer_device
    copy: str  # between the device and the host
    direct: str  # between two devices of one host
    network: str = "all"  # UCX_TLS for a device buffer between hosts
    usually_offered: bool = True  # assumed where UCX could not be asked
    direct_env: tuple[Default, ...] = ()  # without which UCX passes `direct` over


class Platform:
    name: PlatformName
    device_name = ""  # for messages
    mask_variable = ""  # selects the devices
    earlier_masks: tuple[str, ...] = ()  # inherited ones within which the devices are numbered
    transports: DeviceTransports | None = None
    address_variables: tuple[str, ...] = ()  # take the engine's own address
    interface_variables: tuple[str, ...] = ()  # take a network device's name
    eager_env: tuple[Default, ...] = ()  # with --enforce-eager
    prefill_env: tuple[Default, ...] = ()
    copy_env: tuple[Default, ...] = ()  # for a decode on x86 that copies KV itself
    worker_modules: tuple[str, ...] = ()  # vLLM's, for a spare to import
    captures_graphs = False  # CUDA graphs, unless it is told not to
    prefill_tokens = 8192  # a step's budget

    def block_size(self, model: Model) -> int | None:
        """None leaves it to vLLM."""
        return None

    def args(self, role: Role) -> list[Default]:
        return []

    def env(self, engine: Engine, inherited: Mapping[str, str]) -> list[Default]:
        return []

    def device_env(self, devices: Sequence[int]) -> dict[str, str]:
        return {self.mask_variable: ",".join(map(str, devices))}
