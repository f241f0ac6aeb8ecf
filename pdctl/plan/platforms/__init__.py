"""One module a platform, and the choice between them."""

from collections import Counter

from pdctl.engine.environment import Build
from pdctl.host.machine import Host
from pdctl.plan.notes import count
from pdctl.plan.platforms.ascend import AscendPlatform
from pdctl.plan.platforms.base import Platform
from pdctl.plan.platforms.cpu import CpuPlatform
from pdctl.plan.platforms.cuda import CudaPlatform
from pdctl.plan.platforms.rocm import RocmPlatform
from pdctl.plan.platforms.xpu import XpuPlatform
from pdctl.topology.schema import PlatformName, Topology

PLATFORMS: dict[PlatformName, Platform] = {
    p.name: p for p in (CpuPlatform(), XpuPlatform(), CudaPlatform(), RocmPlatform(), AscendPlatform())
}


def choose_platform(topology: Topology, host: Host | None, build: Build | None) -> tuple[PlatformName, str]:
    """The platform and the reason. `build` is the installed vLLM's; None lets the hardware decide."""
    devices = Counter(device.kind for device in (host.devices if host else ()))
    if topology.platform != "auto":
        hidden = "; the accelerators stay unused" if topology.platform == "cpu" and devices else ""
        return topology.platform, f"set in the topology{hidden}"
    for kind, number in devices.most_common():
        if build in (kind, None):
            return kind, f"this machine has {count(number, PLATFORMS[kind].device_name)}"
    if not devices:
        return "cpu", "this machine has no accelerator"
    kind = devices.most_common()[0][0]
    if build == "cpu":
        return (
            "cpu",
            f"the installed vLLM is a CPU build; `pdctl install --platform {kind}` would use the devices",
        )
    return kind, f"this machine has {count(devices[kind], PLATFORMS[kind].device_name)}"
