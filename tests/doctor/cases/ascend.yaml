cann-libraries-missing:
  - |
    ImportError: libascendcl.so: cannot open shared object file: No such file or directory
nnal-missing:
  - |
    OSError: /opt/nnal/atb/lib/libx.so: undefined symbol: _ZN3Mki3FooEv
  - |
    OSError: libatb.so: cannot open shared object file: No such file or directory
npu-driver-not-mounted:
  - |
    ImportError: libascend_hal.so: cannot open shared object file: No such file or directory
mooncake-library-missing:
  - |
    ImportError: libtransfer_engine.so: cannot open shared object file: No such file or directory
torch-npu-mismatch:
  - |
    torch==2.10.0
    torch_npu==2.9.0
torch-npu-broken:
  - |
    RuntimeError: Failed to load the backend extension: torch_npu.
vllm-ascend-mismatch:
  - |
    vllm==0.19.0
    vllm_ascend==0.18.0
vllm-ascend-missing:
  - |
    ModuleNotFoundError: No module named 'vllm_ascend'
vllm-ascend-not-shown:
  - |
    [pip3] torch==2.9.0+cpu
    [pip3] torch_npu==2.9.0
ascend-kernels-not-built:
  - |
    AttributeError: '_OpNamespace' '_C_ascend' object has no attribute 'npu_moe_gating'
cann-op-missing:
  - |
    RuntimeError: aclnnSwiGlu or aclnnSwiGluGetWorkspaceSize not in libopapi.so, or libopapi.sonot found.
wrong-ascend-chip:
  - |
    RuntimeError: Unsupported soc version: Ascend910PremiumA
npu-not-accessible:
  - |
    RuntimeError: Initialize: NPU function error: aclrtSetDevice(device), error code is 507033
npu-init-fails:
  - |
    RuntimeError: SetPrecisionMode: NPU function error: at_npu::native::AclSetCompileopt(aclCompileOpt::ACL_PRECISION_MODE, precision_mode), error code is 500001
npu-out-of-memory:
  - |
    RuntimeError: NPU out of memory. Tried to allocate 1.2 GiB (NPU 0; 60.9 GiB total capacity)
npu-streams-exhausted:
  - |
    RuntimeError: NPU function error: c10_npu::acl::AclmdlRICaptureBegin, error code is 207008
hccl-failed:
  - |
    RuntimeError: HCCL function error: HcclCommInitRootInfo(numRanks, &rootInfo, rank, &comm), error code is 7
ascend-transfer-fails:
  - |
    E20260101 10:00:00.1 7 ascend_direct_transport.cpp:820] Failed to connect to target: 192.0.2.1:20001, status: 103900
npu-call-failed:
  - |
    RuntimeError: call aclnnMatmul failed, detail:EZ1001: the k-axis of the two inputs are different
cann-versions-mixed:
  - |
    torch_npu==2.9.0
    vllm_ascend==0.18.0
    LD_LIBRARY_PATH=/usr/local/Ascend/ascend-toolkit/latest/lib64:/usr/local/Ascend/ascend-toolkit/8.1.RC1/lib64
backend-autoload-off:
  - |
    torch_npu==2.9.0
    vllm_ascend==0.18.0
    TORCH_DEVICE_BACKEND_AUTOLOAD=0
npu-driver-too-old:
  - |
    ImportError: /usr/local/Ascend/lib64/libruntime.so: undefined symbol: halMemAddressReserve
npu-waits-for-rank:
  - |
    RuntimeError: NPU function error: sync, error code is 507048
npu-kernel-fault:
  - |
    RuntimeError: NPU function error: sync, error code is 507035
npu-sync-in-capture:
  - |
    RuntimeError: NPU function error: sync, error code is 107027
npu-addresses-missing:
  - |
    FileNotFoundError: [Errno 2] No such file or directory: '/etc/hccn.conf'
ascend-sleep-mode-off:
  - |
    WARNING Failed to import vllm_ascend_C: not built. Sleep mode will be disabled.
