cpu-kv-cache-too-small:
  - |
    INFO Automatically detected platform cpu.
    ValueError: No available memory for the cache blocks.
kv-cache-too-small:
  - |
    ValueError: The model's max seq len (32768) is larger than the maximum number of tokens that can be stored in KV cache (9000).
no-memory-for-kv:
  - |
    ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`
device-memory-taken:
  - |
    ValueError: Free memory on device cuda:0 (3.1/23.6 GiB) on startup is less than desired GPU memory utilization (0.9, 21.2 GiB).
memory-changed-while-profiling:
  - |
    AssertionError: Error in memory profiling. Initial free memory 10 GiB, current free memory 12 GiB.
node-memory-short:
  - |
    ValueError: Available memory on node 0 (9.1/31.2 GiB) on startup is less than desired CPU memory utilization (0.92, 28.7 GiB).
  - |
    ValueError: The worker already uses 9 GiB (model weights and runtime), more than the 8 GiB of CPU memory reserved for it on node 0
device-out-of-memory:
  - |
    torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 448.00 MiB.
host-out-of-memory:
  - |
    RuntimeError: cudaHostRegister failed: 2
  - |
    RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes.
killed-for-memory:
  - |
    run.sh: line 4:  8121 Killed                  vllm serve org/model
kv-cache-preempts:
  - |
    WARNING Sequence group 7 is preempted by PreemptionMode.RECOMPUTE mode because there is not enough KV cache space.
  - |
    INFO 03-01 10:00:00 [loggers.py:1] Engine 000: Avg prompt throughput: 10.0 tokens/s, Avg generation throughput: 90.0 tokens/s, Running: 40 reqs, Waiting: 9 reqs, GPU KV cache usage: 99.8%
    INFO 03-01 10:00:10 [loggers.py:1] Engine 000: Avg prompt throughput: 10.0 tokens/s, Avg generation throughput: 90.0 tokens/s, Running: 40 reqs, Waiting: 9 reqs, GPU KV cache usage: 99.8%
    INFO 03-01 10:00:20 [loggers.py:1] Engine 000: Avg prompt throughput: 10.0 tokens/s, Avg generation throughput: 90.0 tokens/s, Running: 40 reqs, Waiting: 9 reqs, GPU KV cache usage: 99.8%
kv-cache-size-invalid:
  - |
    RuntimeError: Invalid environment variable VLLM_CPU_KVCACHE_SPACE -1, expect a positive integer value.
kv-pages-do-not-fit:
  - |
    ValueError: The attention backends share no supported KV cache block size (a, b)
  - |
    NotImplementedError: The page size of the layer is not divisible by the maximum page size.
second-engine-on-device:
  - |
    INFO Initializing a V1 LLM engine (v0.20.0)
    INFO GPU KV cache size: 90,000 tokens
    INFO Initializing a V1 LLM engine (v0.20.0)
    torch.OutOfMemoryError: CUDA out of memory.
