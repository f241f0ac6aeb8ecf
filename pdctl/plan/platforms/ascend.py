"""Huawei Ascend NPUs, through the vllm-ascend plugin."""

from collections.abc import Mapping

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.plan.platforms.base import Default, Platform
from pdctl.topology.schema import Role


class AscendPlatform(Platform):
    name = "ascend"
    device_name = "Ascend NPU"
    mask_variable = "ASCEND_RT_VISIBLE_DEVICES"
    address_variables = ("HCCL_IF_IP",)
    interface_variables = ("TP_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")

    def block_size(self, model: Model) -> int | None:
        return 128

    def args(self, role: Role) -> list[Default]:
        binding = {"enable_cpu_binding": False}
        return [Default("additional-config", binding, "vllm-ascend would move threads off the planned cores")]

    def env(self, engine: Engine, inherited: Mapping[str, str]) -> list[Default]:
        return [Default("OMP_PROC_BIND", "false", "as in vllm-ascend's prefill/decode guide")]
