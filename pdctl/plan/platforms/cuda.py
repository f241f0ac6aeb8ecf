"""NVIDIA GPUs."""

from collections.abc import Sequence

from pdctl.plan.platforms.base import Default, DeviceTransports, Platform

READ_WITHOUT_NVLINK = Default(
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on", "else cards without NVLink read KV through TCP"
)


class Cuda(Platform):
    name = "cuda"
    device_name = "NVIDIA GPU"
    mask_variable = "CUDA_VISIBLE_DEVICES"
    transports = DeviceTransports("cuda", "cuda_copy", "cuda_ipc", direct_env=(READ_WITHOUT_NVLINK,))

    def device_env(self, devices: Sequence[int]) -> dict[str, str]:
        # CUDA's own order is fastest first.
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **super().device_env(devices)}
