nvidia-driver-too-old:
  - |
    pynvml.NVMLError_FunctionNotFound: Function Not Found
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
    RuntimeError: CUDA error: unknown error
  - |
    RuntimeError: No CUDA GPUs are available
kernel-image-missing:
  - |
    RuntimeError: HIP error: hipErrorInvalidDeviceFunction
  - |
    torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device
gpu-too-old-for-feature:
  - |
    ValueError: No valid attention backend found for cuda. Reasons: compute capability not supported
  - |
    ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0. Your Tesla T4 GPU has compute capability 7.5.
device-index-wrong:
  - |
    IndexError: visible device ordinal 2 is out of range for CUDA_VISIBLE_DEVICES=0,1
  - |
    RuntimeError: device >= 0 && device < num_gpus INTERNAL ASSERT FAILED
  - |
    RuntimeError: CUDA error: invalid device ordinal
  - |
    ValueError: Current node has no GPU available. current_node_resource={}
device-used-before-fork:
  - |
    RuntimeError: Cannot re-initialize XPU in forked subprocess.
rocm-libraries-missing:
  - |
    ImportError: libamdhip64.so.7: cannot open shared object file: No such file or directory
cuda-toolkit-missing:
  - |
    fatal error: cublasLt.h: No such file or directory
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
kernel-build-fails:
  - |
    RuntimeError: Ninja build failed.
gpu-peer-access-fails:
  - |
    RuntimeError: CUDA error: peer access is not supported between these two devices
gpu-feature-withheld:
  - |
    RuntimeError: UVA is not available
cuda-library-call-fails:
  - |
    RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE
pynvml-clash:
  - |
    AttributeError: module 'pynvml' has no attribute 'nvmlInit'
nvlink-multicast-fails:
  - |
    transport/nvls.cc:1 NCCL WARN Cuda failure 1 'invalid argument'
attention-backend-unfit:
  - |
    ValueError: Selected backend FLASH_ATTN is not valid for this configuration. Reason: ['kv_cache_dtype not supported']
graph-capture-fails:
  - |
    RuntimeError: CUDA error: operation not permitted when stream is capturing
rocm-kernel-files-unreadable:
  - |
    rocblaslt error: Could not load /opt/rocm/lib/library/kernels.dat
