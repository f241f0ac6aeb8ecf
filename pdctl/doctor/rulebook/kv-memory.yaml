source: >-
  vLLM's kv_cache_utils.py and workers, torch's allocators, the kernel's OOM killer, and public reports.
rules:
  - id: cpu-kv-cache-too-small
    summary: The KV cache can't hold one request of the full context length
    match:
      - 'KV cache is needed, which is larger than|larger than the maximum number of tokens that can be stored in KV cache|No available memory for the cache blocks'
      - 'To serve at least one request with the model'
    platforms: [cpu]
    explains: [kv-cache-too-small, no-memory-for-kv]
    cause: >-
      On a CPU the cache has a size of its own (4 GiB by default in older releases), whatever the message
      says of the GPU.
    fix: >-
      Raise VLLM_CPU_KVCACHE_SPACE or `--kv-cache-memory-bytes` (`kv_cache` in a topology), or lower
      `--max-model-len` to {length|what you need}.
    cases:
      - settings:
          - 'VLLM_CPU_KVCACHE_SPACE=\d'
        cause: >-
          VLLM_CPU_KVCACHE_SPACE sets the size of the cache in GiB, and its value is too small for this
          context length.
        fix: Raise it, or lower `--max-model-len` to {length|what you need}.

  - id: kv-cache-too-small
    summary: The KV cache can't hold one request of the full context length
    match:
      - 'KV cache is needed, which is larger than(?:.*estimated maximum model length is (?P<length>\d+))?'
      - 'larger than the maximum number of tokens that can be stored in KV cache(?: \((?P<length>\d+))?'
      - 'To serve at least one request with the model'
    cause: >-
      The context length defaults to the model's longest, and what is left after the weights is too little
      for it.
    fix: >-
      Lower `--max-model-len` to {length|what you need}, or give the cache more: a higher
      `--gpu-memory-utilization`, `--kv-cache-dtype fp8`, or more devices.

  - id: no-memory-for-kv
    summary: No memory is left for the KV cache
    match:
      - 'No available memory for the cache blocks|Cannot auto-fit max_model_len|Available KV cache memory: -'
    cause: The weights and the peak activations use up the engine's share of the device.
    fix: >-
      Raise `--gpu-memory-utilization`; lower `--max-num-seqs` and `--max-num-batched-tokens`; or use more
      devices, or a smaller or quantised model.

  - id: device-memory-taken
    summary: Another process holds part of the device's memory
    match:
      - 'Free memory on device.{0,60}on startup is less than'
    cause: >-
      `--gpu-memory-utilization` is a share of the device's total, and more than that is not free: another
      engine, a leftover worker or the desktop has the rest.
    fix: >-
      End the other process, use separate devices, or lower `--gpu-memory-utilization` so that the shares
      add up to less than 1.

  - id: memory-changed-while-profiling
    summary: Another process changed the device's memory during profiling
    match:
      - 'Error in memory profiling'
      - 'Memory usage increased after sleeping'
    cause: >-
      vLLM measures free memory before and after a trial run, and something else freed memory in between.
    fix: Start engines that share a device one after the other, or set `--kv-cache-memory-bytes`.

  - id: node-memory-short
    summary: A NUMA node has less free memory than is asked of it
    match:
      - 'Available memory on node \d+ .{0,60}is less than'
      - 'VLLM_CPU_KVCACHE_SPACE.{0,80}(?:exceeds|larger than|too large)'
      - 'more than the \S+ GiB of CPU memory reserved'
    cause: >-
      A CPU worker takes its memory from one node, and without an explicit KV size it claims most of that
      node, so two on one node collide. On a CPU, `--gpu-memory-utilization` is that share.
    fix: >-
      Give an explicit, smaller KV size (`kv_cache` in a topology, or `--kv-cache-memory-bytes`), or end
      what else uses the node.

  - id: device-out-of-memory
    summary: The GPU ran out of memory
    match:
      - '(?:CUDA|HIP) out of memory|(?:CUDA|HIP) (?:error|failure):? .{0,5}out of memory|CUBLAS_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|Triton Error \[CUDA\]: out of memory'
      - 'torch\.(?:cuda\.)?OutOfMemoryError: (?:CUDA|HIP|Allocation)|CUDA_ERROR_OUT_OF_MEMORY|Failed to CUDA calloc'
      - 'MPS backend out of memory|RESOURCE_EXHAUSTED.{0,200}(?:hbm|allocat)|hipErrorOutOfMemory'
    explains: [triton-compile-fails, nccl-failed]
    cause: >-
      While loading, the weights don't fit, or another process holds the card. Later, the KV cache has left
      too little for activations, graphs or the sampler.
    fix: >-
      While loading, use more devices or a quantised model. Later, lower `--gpu-memory-utilization`,
      `--max-num-seqs` or `--max-model-len`, or use `--enforce-eager`.
    cases:
      - needs:
          - 'Process \d+ has (?:[2-9]|\d\d+)\.\d+ GiB memory in use.{0,200}this process has'
        cause: Another process holds a part of the card, as the message shows.
        fix: End that process, or use another card. To share it, lower `--gpu-memory-utilization`.
      - needs:
          - 'in (?:create_weights|load_model|load_weights|initialize_model)\b|Failed to load model - not enough'
        cause: The weights alone do not fit on the card.
        fix: >-
          Use more devices (`--tensor-parallel-size`), a smaller or quantised model, or `--cpu-offload-gb`. A
          lower `--gpu-memory-utilization` does not help.
      - needs:
          - 'when warming up (?:sampler|pooler)|in _dummy_sampler_run'
        cause: The sampler is tried with the largest batch, and too little is left for it.
        fix: Lower `--max-num-seqs` or `--gpu-memory-utilization`.
      - needs:
          - 'in capture_model'
        cause: The KV cache has left too little for the graphs.
        fix: Lower `--gpu-memory-utilization` or `--max-num-seqs`, or start with `--enforce-eager`.
      - phase: serving
        cause: A batch needed more for its activations than the KV cache had left free.
        fix: Lower `--gpu-memory-utilization` or `--max-num-batched-tokens`.

  - id: host-out-of-memory
    summary: The host could not allocate memory
    match:
      - 'DefaultCPUAllocator: (?:can''t allocate|not enough) memory|std::bad_alloc|(?:^|[^a-z])MemoryError\b|\[Errno 12\] Cannot allocate|unable to mmap \d+ bytes|aligned_alloc failed|Error: Too large swap space'
      - 'cudaHost(?:Alloc|Register) failed|Failed to allocate pinned'
    cause: >-
      The weights, the KV cache or the swap space need more memory than the machine, the node or the
      container has.
    fix: >-
      Lower the KV cache (VLLM_CPU_KVCACHE_SPACE is for each rank), `--swap-space` or `--max-model-len`, or
      use a smaller model.

  - id: killed-for-memory
    kind: symptom
    summary: A process was killed, most likely for lack of memory
    match:
      - 'died \(-9\)|exit ?code:? -9\b|(?:died with|by|signal).{0,12}SIGKILL|(?:^|\d +)Killed\b|(?:exit|exited with) (?:code|status):? 137|Exited \(137\)|Failed core proc\(s\): \{.{0,40}: -9\}'
      - 'OOMKilled|Out of memory: Killed process|oom[-_]kill|killed due to (?:memory pressure|the node running low)'
    cause: >-
      The kernel's OOM killer sends SIGKILL and leaves nothing in the engine's log. The limit may be the
      machine's, a container's or a NUMA node's; files in /dev/shm count too. A person or a time-out can
      send the same signal.
    fix: >-
      Confirm it in the kernel's log. Then lower the KV cache or the model's size, or raise the memory
      limit.
    commands:
      - sudo dmesg -T | grep -i -E 'out of memory|oom-kill'

  - id: kv-cache-preempts
    degrades: true
    severity: warning
    summary: Requests are preempted for lack of KV cache
    match:
      - 'is preempted by PreemptionMode|not enough KV cache space'
    cause: More tokens are in flight than the cache holds, so some are computed twice.
    fix: Give the cache more memory, or lower `--max-num-seqs`.

  - id: kv-cache-size-invalid
    summary: VLLM_CPU_KVCACHE_SPACE is not a whole number of GiB
    match:
      - 'Invalid environment variable VLLM_CPU_KVCACHE_SPACE|int\(os\.getenv\("VLLM_CPU_KVCACHE_SPACE'
    cause: It takes a positive integer, with no unit.
    fix: Write it as VLLM_CPU_KVCACHE_SPACE=8, or use `--kv-cache-memory-bytes`, which takes units.

  - id: kv-pages-do-not-fit
    summary: The layers' KV pages can't be brought to one size
    match:
      - 'page size of the layer is not divisible|in unify_kv_cache_spec_page_size|block_size \(\d+\) must be <= max_num_batched_tokens'
      - 'page size is not divisible by the maximum page size|cannot express this model''s mixed page sizes|share no supported KV cache block size|KV cache block size \d+ is not supported by|No common block size|Invalid prefix_match_unit'
      - '(?:divisible by|multiple of) hash_block_size'
    cause: >-
      A hybrid model, or a model with its draft model, needs one page size for all layers. That fixes the
      block size, and some KV data types and batch limits don't fit it.
    fix: >-
      Leave `--block-size` and `--kv-cache-dtype` at their defaults, keep `--max-num-batched-tokens` above
      the block size, or drop the draft model.
    cases:
      - needs:
          - 'hash_block_size'
        cause: >-
          Prefix caching and KV connectors hash blocks of one size, which must divide the block size of every
          cache group of this hybrid model.
        fix: >-
          Set `--prefix-match-unit` to a divisor of them all, leave `--block-size` at its default, or drop the
          connector.

  - id: second-engine-on-device
    summary: A second engine started while the first still held the device
    leads_to:
      - '\[(?:device-memory-taken|memory-changed-while-profiling|no-memory-for-kv|node-memory-short|(?:device|xpu|npu)-out-of-memory)\]'
    cause: >-
      Each engine takes most of the device's memory by default, and keeps it until its process ends. Deleting
      an `LLM` object may not free it.
    fix: >-
      Give each engine a device or a process of its own. To share a device, set `--gpu-memory-utilization` so
      that the shares add up to less than 1.
