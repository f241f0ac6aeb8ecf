"""AMD GPUs."""

from pdctl.plan.platforms.base import DeviceTransports, Platform


class RocmPlatform(Platform):
    name = "rocm"
    device_name = "AMD GPU"
    mask_variable = "HIP_VISIBLE_DEVICES"
    worker_modules = ("vllm.v1.worker.gpu_worker",)
    earlier_masks = ("ROCR_VISIBLE_DEVICES",)
    captures_graphs = True
    # torch calls an AMD GPU "cuda".
    transports = DeviceTransports("cuda", "rocm_copy", "rocm_ipc")
