"""Intel GPUs."""

from collections.abc import Mapping

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.plan.platforms.base import Default, DeviceTransports, Platform
from pdctl.topology.schema import Role


class XpuPlatform(Platform):
    name = "xpu"
    device_name = "Intel GPU"
    mask_variable = "ZE_AFFINITY_MASK"
    worker_modules = ("vllm.v1.worker.xpu_worker",)
    # No released UCX has ze_ipc, so it is used only where the probe has seen it.
    transports = DeviceTransports("xpu", "ze_copy", "ze_ipc", network="ib,rc,ze_copy", usually_offered=False)

    def block_size(self, model: Model) -> int | None:
        return 64

    def args(self, role: Role) -> list[Default]:
        return [Default("enforce-eager", True, "as in vLLM's own prefill/decode test on Intel GPUs")]

    def env(self, engine: Engine, inherited: Mapping[str, str]) -> list[Default]:
        return [
            Default("VLLM_WORKER_MULTIPROC_METHOD", "spawn", "Level Zero does not survive a fork"),
            Default("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE", "device numbers count cards, not tiles"),
            Default("UCX_MEMTYPE_CACHE", "0", "as in llm-d's recipe for Intel GPUs"),
        ]
