"""What each platform's image, device plugin and DRA driver are called."""

from dataclasses import dataclass

from pdctl.topology.schema import PlatformName
from pdctl.units import GIB


@dataclass(frozen=True)
class Vendor:
    repository: str
    version: str | None = None  # None: the release that pdctl would install
    resource: str | None = None  # the device plugin's
    device_class: str | None = None  # the DRA driver's
    device_bytes: int = 0  # a typical card's memory
    render_groups: tuple[int, ...] = ()  # a guess at who owns /dev/dri on the nodes


VENDORS: dict[PlatformName, Vendor] = {
    "cpu": Vendor("docker.io/vllm/vllm-openai-cpu"),
    "xpu": Vendor(
        "docker.io/vllm/vllm-openai-xpu", None, "gpu.intel.com/xe", "gpu.intel.com", 24 * GIB, (107,)
    ),
    "cuda": Vendor("docker.io/vllm/vllm-openai", None, "nvidia.com/gpu", "gpu.nvidia.com", 80 * GIB),
    "rocm": Vendor("docker.io/vllm/vllm-openai-rocm", None, "amd.com/gpu", "gpu.amd.com", 192 * GIB, (44,)),
    # vllm-ascend trails vLLM, and its DRA drivers share no class name.
    "ascend": Vendor("quay.io/ascend/vllm-ascend", "0.23.0", "huawei.com/Ascend910"),
}
