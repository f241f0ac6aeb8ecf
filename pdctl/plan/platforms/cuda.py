"""NVIDIA GPUs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pdctl.engine.environment import Engine
from pdctl.plan.platforms.base import Default, DeviceTransports, Platform

READ_WITHOUT_NVLINK = Default(
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on", "else cards without NVLink read KV through TCP"
)


class CudaPlatform(Platform):
    name = "cuda"
    device_name = "NVIDIA GPU"
    mask_variable = "CUDA_VISIBLE_DEVICES"
    worker_modules = ("vllm.v1.worker.gpu_worker",)
    captures_graphs = True
    transports = DeviceTransports("cuda", "cuda_copy", "cuda_ipc", direct_env=(READ_WITHOUT_NVLINK,))

    def env(self, engine: Engine, inherited: Mapping[str, str]) -> list[Default]:
        packages = engine.packages.keys()
        if not packages >= {"flashinfer-python", "ninja"} or "flashinfer-cubin" in packages:
            return []
        # Last, so that it hides none of the user's own programs.
        path = f"{inherited.get('PATH') or os.defpath}:{Path(engine.python).parent}"
        return [Default("PATH", path, "FlashInfer needs the environment's ninja to compile its kernels")]

    def device_env(self, devices: Sequence[int]) -> dict[str, str]:
        # CUDA's own order is fastest first.
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **super().device_env(devices)}
