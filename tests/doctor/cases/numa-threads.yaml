numa-binding-forbidden:
  - |
    RuntimeError: numa_migrate_pages failed. errno: 1
numactl-missing:
  - |
    RuntimeError: numactl is required for NUMA binding but is not installed or not available on PATH.
too-few-numa-nodes:
  - |
    AssertionError: Not enough allowed NUMA nodes to bind threads of 2 local CPUWorkers. Allowed NUMA nodes are [0].
thread-lists-do-not-match-ranks:
  - |
    ValueError: GPU index 3 exceeds numa_bind_nodes size 2.
  - |
    VLLM_CPU_OMP_THREADS_BIND=0-31 vllm serve org/model -tp 2
cpus-not-available:
  - |
    libnuma: Warning: cpu argument 64-127 is out of range
    Segmentation fault (core dumped)
openmp-binding-ignored:
  - |
    OMP: Warning #124: Ignoring invalid OS proc ID 5.
  - |
    OMP: Warning #125: No valid OS proc IDs specified - not using affinity.
    INFO:     Application startup complete.
  - |
    libgomp: Number of places reduced from 2 to 1 because some places didn't contain any usable logical CPUs
  - |
    libgomp: None of the places contain usable logical CPUs
  - |
    libgomp: Invalid value for enviroment variable GOMP_CPU_AFFINITY
numa-layout-missing:
  - |
    FileNotFoundError: [Errno 2] No such file or directory: 'lscpu'
two-openmp-runtimes:
  - |
    OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized.
preload-missing:
  - |
    ERROR: ld.so: object '/usr/lib/libtcmalloc_minimal.so.4' from LD_PRELOAD cannot be preloaded (cannot open shared object file): ignored.
thread-limit:
  - |
    libgomp: Thread creation failed: Resource temporarily unavailable
node-out-of-memory:
  - |
    INFO Automatically detected platform cpu.
    ERROR Worker proc VllmWorker-1 died unexpectedly, exit code: -9
one-socket:
  - |
    PyTorch version: 2.13.0+cpu
    Model name: Intel(R) Xeon(R) Gold 6430
    Socket(s): 1
lscpu-unreadable:
  - |
    File "/env/vllm/utils/cpu_resource_utils.py", line 1, in _get_cpu_list
    json.decoder.JSONDecodeError: Expecting value: line 9
binding-skipped:
  - |
    WARNING CPU affinity is already constrained for this process. Skipping automatic NUMA binding
threads-span-nodes:
  - |
    Warning: All CPUs should be on the same NUMA node for optimal performance.
oneccl-worker-unbound:
  - |
    RuntimeError: oneCCL: exec.cpp:1 start_workers: EXCEPTION: failed to start worker # 1
