xpu-not-visible:
  - |
    RuntimeError: No XPU devices are available.
oneapi-mismatch:
  - |
    ImportError: /env/lib/libsycl.so.8: undefined symbol: urBindlessImagesImportExternalMemoryExp
xpu-packages-missing:
  - |
    RuntimeError: No backend type associated with device type xpu
  - |
    ModuleNotFoundError: No module named 'vllm_xpu_kernels'
dri-by-path-missing:
  - |
    RuntimeError: oneCCL: ze_fd_manager.cpp:144 init_device_fds: EXCEPTION: opendir failed: could not open device directory
xpu-peer-access-fails:
  - |
    RuntimeError: oneCCL: ze_call.cpp:28 do_call: EXCEPTION: ze error at zeMemOpenIpcHandle, code: ZE_RESULT_ERROR_INVALID_ARGUMENT
oneccl-failed:
  - |
    |CCL_ERROR| atl_ofi.cpp:243 init: can't find suitable provider
xpu-out-of-memory:
  - |
    RuntimeError: Allocation is out of device memory on current platform.
  - |
    RuntimeError: level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
xpu-device-lost:
  - |
    RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)
xpu-feature-unsupported:
  - |
    RuntimeError: Only XE2 cutlass kernel is supported currently.
level-zero-error:
  - |
    zeModuleCreate failed with error 0x70000004
xpu-graph-fails:
  - |
    RuntimeError: wait cannot be called for a queue which is recording to a command graph.
