nvidia-driver-too-old:
  - |
    RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.
  - |
    PyTorch version : 2.13.0+cu130
    Nvidia driver version : 550.54.15
driver-parts-mismatch:
  - |
    RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported display driver / cuda driver combination
fabric-manager-down:
  - |
    RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized
nvidia-driver-missing:
  - |
    ImportError: libcuda.so.1: cannot open shared object file: No such file or directory
cuda-build-on-other-host:
  - |
    $ vllm serve m --device cpu
    ImportError: libcuda.so.1: cannot open shared object file: No such file or directory
gpu-not-visible:
  - |
    RuntimeError: No CUDA GPUs are available
kernel-image-missing:
  - |
    torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device
gpu-too-old-for-feature:
  - |
    ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0. Your Tesla T4 GPU has compute capability 7.5.
device-index-wrong:
  - |
    RuntimeError: CUDA error: invalid device ordinal
device-used-before-fork:
  - |
    RuntimeError: Cannot re-initialize XPU in forked subprocess.
rocm-libraries-missing:
  - |
    ImportError: libamdhip64.so.7: cannot open shared object file: No such file or directory
cuda-toolkit-missing:
  - |
    RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist
gpu-fault:
  - |
    RuntimeError: CUDA error: an illegal memory access was encountered
nccl-failed:
  - |
    RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)
device-permission:
  - |
    failed to open /dev/dri/renderD128: Permission denied
