nixl-missing:
  - |
    RuntimeError: NIXL is not available
nixl-for-other-cuda:
  - |
    ImportError: detected CUDA 13 but nixl-cu13 is not installed
nixl-plugin-missing:
  - |
    RuntimeError: Worker failed with error ''UCX''
  - |
    E0101 10:00:00.1 9 nixl_agent.cpp:322] createBackend: unsupported backend 'UCX'
ze-ipc-unavailable:
  - |
    UCX  WARN  transport 'ze_ipc' is not available, please use one or more of: self, tcp
ze-ipc-requested:
  - |
    UCX_TLS=ze_ipc,tcp vllm serve org/model
ze-ipc-copy-fails:
  - |
    ze_ipc_ep.c:200  UCX ERROR  zeCommandListAppendMemoryCopy failed with error 0x70000003
ucx-no-gpu-support:
  - |
    E ucx_utils.cpp:500 VRAM memory is detected as host by UCX.
    nixl._bindings.nixlBackendError: NIXL_ERR_BACKEND
ucx-transport-unavailable:
  - |
    UCX  WARN  transport 'rc' is not available, please use one or more of: self, tcp
ucx-device-unavailable:
  - |
    UCX  WARN  network device 'mlx5_0:1' is not available, please use one or more of: 'lo'(tcp)
ucx-nothing-usable:
  - |
    ucp_context.c:1 UCX  ERROR no usable transports/devices (asked rc on all devices)
ucx-no-route:
  - |
    select.c:1 UCX  ERROR no active messages transport to <no debug data>: posix/memory - no peer failure handler
ucx-tcp-only:
  - |
    UCX_TLS=tcp vllm serve org/model
memlock-limit:
  - |
    ib_iface.c:1 UCX  ERROR iface=0x1: failed to create UD QP TX wr:64: Cannot allocate memory
  - |
    UCX  ERROR ibv_reg_mr(address=0x7f, length=4096, access=0xf) failed: Cannot allocate memory : Please set max locked memory (ulimit -l) to 'unlimited'
nixl-registration-failed:
  - |
    ib_md.c:1 UCX  ERROR ibv_reg_mr(address=0x7f00, length=1024, access=0xf) failed: Bad address
ptrace-restricted:
  - |
    cma_ep.c:81 UCX ERROR process_vm_readv(pid=77 {0x7f,64}-->{0x7e,64}) returned -1: Operation not permitted
gpu-ipc-fails:
  - |
    cuda_ipc_cache.c:1 UCX  ERROR cuIpcOpenMemHandle() failed: invalid device context
nixl-wrong-peer:
  - |
    RuntimeError: Remote NIXL agent engine ID mismatch. Expected a,received b.
side-channel-cannot-bind:
  - |
    zmq.error.ZMQError: Address already in use (addr='tcp://localhost:5600')
roles-disagree:
  - |
    AssertionError: Remote is missing locally owned layers: 4
  - |
    ValueError: push group-count mismatch for r1: 1 local vs 2 remote groups
  - |
    E0101 10:00:00.0 1 nixl_agent.cpp:1] makeXferReq: length mismatch at index pair 3
  - |
    RuntimeError: NIXL compatibility hash mismatch. Local: a1, Remote: b2.
  - |
    RuntimeError: Packed KV block rows differ between P and D.
block-sizes-differ:
  - |
    AssertionError: Heterogeneous block sizes are not supported with host buffer
parallel-sizes-do-not-pair:
  - |
    NotImplementedError: Replicated PCP cannot be paired with a DCP-sharded NIXL peer.
  - |
    AssertionError: Decode TP cannot be smaller than prefill TP
  - |
    NotImplementedError: NIXL head-sharded draft KV under an MLA target requires local TP >= remote TP
nixl-handshake-failed:
  - |
    ERROR NIXL transfer failure: handshake_failed | Context: {}
nixl-peer-lost:
  - |
    nixl._bindings.nixlRemoteDisconnectError: NIXL_ERR_REMOTE_DISCONNECT
kv-lease-expired:
  - |
    WARNING Releasing expired KV blocks for request r1 which were retrieved by 0 decode worker(s) within 480 seconds.
  - |
    ERROR Force freed expired request: cmpl-1. Reason: Request exceeded timeout threshold
nixl-backend-error:
  - |
    nixl_cu12._bindings.nixlBackendError: NIXL_ERR_BACKEND
nixl-transfer-failed:
  - |
    ERROR NIXL transfer failure: transfer_failed
ucx-versions-mixed:
  - |
    ucp_context.c:1 UCX  WARN  UCP version is incompatible, required: 1.20, actual: 1.14
    nixlBackendError: NIXL_ERR_BACKEND
  - |
    ucp_context.c:1 UCX  WARN  UCP API version is incompatible: required >= 1.20, actual 1.12.1
rdma-access-fails:
  - |
    srd_iface.c:1 UCX ERROR send completion[0] with error on efa0: Work Request Flushed Error
  - |
    ib_mlx5_log.c:1 UCX  ERROR Remote access on mlx5_1:1/IB (synd 0x13 vend 0x88)
rdma-device-unusable:
  - |
    ib_md.c:1 UCX ERROR failed to open mlx5_1: Operation not permitted
  - |
    ib_device.c:1 UCX  ERROR ibv_create_ah(dlid=49152) failed: Connection timed out
libfabric-fails:
  - |
    E0101 10:00:00.0 1 rail.cpp:1] fi_getinfo failed for rail 0
nixl-layout-unsupported:
  - |
    ValueError: A KV cache layer spans multiple NIXL regions
  - |
    AssertionError: All kv cache tensors must have the same size
ucx-no-protocol:
  - |
    proto_reconfig.c:1 UCX  ERROR cannot find remote protocol for: cfg#1 | put from cuda/GPU1 to host
rdma-queue-refused:
  - |
    ib_iface.c:1 UCX  ERROR iface=0x1: failed to create RC QP TX wr:64 sge:4 inl:64: Operation not supported
  - |
    rc_iface.c:1 UCX  ERROR ibv_create_srq() failed: Invalid argument
nixl-region-not-registered:
  - |
    File "/env/nixl_connector.py", line 1, in register_kv_caches
      handle = self.agent.prepXferDlist(name, descs, handles)
    nixlNotFoundError: NIXL_ERR_NOT_FOUND
kv-wait-endless:
  - |
    INFO 03-01 10:00:00 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 0 reqs, Waiting: 1 reqs, GPU KV cache usage: 0.4%, External prefix cache hit rate: 100.0%
    INFO 03-01 10:00:10 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 0 reqs, Waiting: 1 reqs, GPU KV cache usage: 0.4%, External prefix cache hit rate: 100.0%
    INFO 03-01 10:00:20 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 0 reqs, Waiting: 1 reqs, GPU KV cache usage: 0.4%, External prefix cache hit rate: 100.0%
