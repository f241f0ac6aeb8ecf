source: >-
  vLLM's csrc/cpu/utils.cpp, cpu_worker.py and ompmultiprocessing.py, libnuma, the OpenMP runtimes, and
  public reports.
rules:
  - id: numa-binding-forbidden
    degrades: true
    summary: This process may not bind memory to a NUMA node
    match:
      - 'numa_(?:migrate_pages|set_membind|set_interleave_mask) failed'
      - '(?:[gs]et_mempolicy|mbind|setting membind|migrate_pages): Operation not permitted|lacks permission to set NUMA memory policy'
    cause: >-
      A container's default profile forbids the NUMA system calls. Old releases of vLLM stop at this; newer
      ones go on, with memory that may lie on a far node.
    fix: >-
      Run the container with `--cap-add SYS_NICE --security-opt seccomp=unconfined`. On Kubernetes, add the
      capability SYS_NICE.

  - id: numactl-missing
    degrades: true
    summary: numactl is not installed
    match:
      - 'numactl is required for NUMA binding|numactl: (?:command )?not found|No such file or directory: ''numactl'''
    cause: It is what binds an engine's memory to its node before the engine starts.
    fix: Install it.
    commands:
      - sudo apt-get install -y numactl

  - id: too-few-numa-nodes
    summary: There are more ranks than NUMA nodes to bind them to
    match:
      - 'No(?:t)? enough allowed NUMA nodes|No NUMA nodes? (?:is |are )?(?:allowed|available)'
      - 'Auto thread-binding failed due to'
      - 'allowed_numa_nodes\[|node_to_cpus\['
    cause: >-
      Automatic binding gives each rank a whole NUMA node, and this process may use too few. Where it lists
      none, lscpu shows no node for the CPUs, as in many virtual machines and containers.
    fix: >-
      Give each rank a CPU list of its own, such as VLLM_CPU_OMP_THREADS_BIND='0-15|16-31', or use fewer
      ranks. `pdctl up` writes these lists.

  - id: thread-lists-do-not-match-ranks
    summary: The binding does not have one list for each rank
    match:
      - 'Given number of CPU id list .* doesn''t match|omp_cpuids(?:_list)?(?:\.split\(.{3}\))?\[(?:self\.)?(?:local_)?rank\]'
      - 'exceeds numa_bind_(?:nodes|cpus) size'
    cause: >-
      VLLM_CPU_OMP_THREADS_BIND takes a list for each rank, with `|` between them. `--numa-bind-nodes` and
      `--numa-bind-cpus` take an entry for each visible GPU.
    fix: >-
      Write as many lists as ranks, in quotes: VLLM_CPU_OMP_THREADS_BIND='0-15|16-31'.

  - id: cpus-not-available
    degrades: true
    summary: Threads are bound to CPUs or nodes that this process may not use
    match:
      - 'libnuma: Warning: (?:cpu|node) argument \S+ (?:is )?out of range|<[\d,-]+> is invalid'
      - 'sched_setaffinity(?: failed|: Invalid|\(0, )|failed to set pid \d+''s affinity|Thread creation failed: Invalid argument'
      - 'omp_cpu_mask(?:->size)? |Failed to parse CPU string|numa_parse_(?:node|cpu)string.{0,40}failed'
      - 'OMP: Error #\d+.{0,60}affinity'
      - 'Node \S+ is not in available memory nodes|(?:set_mempolicy|mbind): Invalid argument'
      - 'pthread_setaffinity_np failed|(?:cpu|node) argument \S+ out of range|node argument \d+ is|Invalid CPU list|CPU number \d+ is not eligible'
    cause: >-
      The list names CPUs that don't exist, or that lie outside the container's cpuset, or a node with no
      memory. NIXL on a CPU also moves its thread to each node's last core, which a cpuset may leave out.
    fix: List only CPUs that the command shows, or set VLLM_CPU_OMP_THREADS_BIND=nobind.
    commands:
      - grep -E 'Cpus_allowed_list|Mems_allowed_list' /proc/self/status
    cases:
      - needs:
          - 'sched_setaffinity\(0, rsv_cores'
        cause: >-
          NixlConnector on a CPU moves its thread to the last core of each NUMA node, and this cpuset holds
          none of them.
        fix: >-
          Put a node's last core in the container's cpuset, or use pdctl's tmpfs connector, which moves no
          thread.

  - id: openmp-binding-ignored
    degrades: true
    severity: warning
    summary: OpenMP did not bind its threads to the listed CPUs
    match:
      - 'OMP: Warning #\d+.{0,60}(?:invalid OS proc|No valid OS proc|not using affinity|thread affinity mask)'
      - 'libgomp: (?:Number of places reduced|None of the places contain|Logical CPU number \S+ out of range|Invalid value for environ?ment variable (?:OMP_PLACES|GOMP_CPU))'
    cause: >-
      OpenMP drops each listed CPU that lies outside the mask which its process inherited, from `taskset`,
      `numactl`, a cpuset or its parent. The compute threads then share the CPUs that are left, so the server
      answers, but many times more slowly.
    fix: >-
      Start vLLM with a mask that holds every CPU in VLLM_CPU_OMP_THREADS_BIND, or list only CPUs that the
      command shows.
    commands:
      - grep Cpus_allowed_list /proc/self/status

  - id: numa-layout-missing
    summary: vLLM can't read this machine's NUMA layout
    match:
      - '(?:No such file or directory|doesn''t exit|does not exist).{0,5}(?:lscpu|/sys/devices/system/node)|/sys/devices/system/node/\S+ doesn''t exi|Command ''.{0,3}lscpu.* returned non-zero|lscpu: (?:command )?not found'
      - 'doesn''t support auto CPU binding|could not detect the GPU-to-NUMA topology|No NUMA support available|system does not support NUMA policy'
      - 'Auto thread-binding is not supported'
    cause: >-
      Automatic binding needs lscpu and the kernel's NUMA files, and this system or sandbox lacks one of
      them.
    fix: >-
      Install util-linux, give the lists yourself (VLLM_CPU_OMP_THREADS_BIND, or --numa-bind-nodes), or turn
      binding off.
    commands:
      - export VLLM_CPU_OMP_THREADS_BIND=nobind

  - id: two-openmp-runtimes
    summary: Two OpenMP runtimes are loaded
    match:
      - 'OMP: Error #15|MKL_THREADING_LAYER=INTEL is incompatible with libgomp'
      - 'assert not \(self\.use_iomp and self\.use_gomp'
    cause: >-
      Intel's and GNU's runtimes each bind and spin their own threads, so they refuse to share a process.
    fix: Keep only one of libiomp5 and libgomp in LD_PRELOAD. For MKL, set MKL_THREADING_LAYER=GNU.

  - id: preload-missing
    severity: warning
    summary: A library that should be preloaded is not
    match:
      - 'ld\.so: object ''\S+'' from LD_PRELOAD cannot be preloaded'
    cause: >-
      LD_PRELOAD names a file that is absent, or is for another architecture. The program runs without it,
      more slowly.
    fix: Install tcmalloc and intel-openmp, and put their real paths in LD_PRELOAD.

  - id: thread-limit
    summary: The process may not start more threads
    match:
      - 'Thread creation failed: Resource temp|can''t start new thread|pthread_create failed|OMP: Error #34|ThreadPoolBuildError|thread constructor failed'
    cause: >-
      Each library starts a thread for every CPU of the host, and together they pass the limit on processes
      (`ulimit -u`, or the container's pids limit). An old Docker's seccomp profile has the same effect.
    fix: Raise that limit, or set OMP_NUM_THREADS, OPENBLAS_NUM_THREADS and RAYON_NUM_THREADS lower.

  - id: node-out-of-memory
    ruled_out_by: ['numa_nodes=1$', system=macos]
    summary: A worker was killed, probably because its NUMA node ran out of memory
    match:
      - 'died \(-9\)|exit ?code:? -9\b|\bSIGKILL\b|(?:^|\d +)Killed\b|CONSTRAINT_MEMORY_POLICY|(?:exit|exited with) (?:code|status):? 137'
    unless:
      - 'Shutting down'
    platforms: [cpu]
    explains: [killed-for-memory]
    cause: >-
      Thread binding also confines each worker's memory to one NUMA node. Its share of the weights and its
      KV cache must fit there, and in the container's limit, however much the other nodes have free.
    fix: >-
      Lower the KV cache (VLLM_CPU_KVCACHE_SPACE, or `kv_cache` in the topology), or use more ranks, one on
      each node.
    commands:
      - numactl --hardware

  - id: one-socket
    severity: info
    summary: This system shows one socket
    cause: >-
      If the machine has two, the second is not visible here: it is empty or disabled, or this is a virtual
      machine. Prefill and decode can't then have a socket each.
    fix: >-
      pdctl can split the one socket between them: set `fallback: split` in the topology, or leave `socket`
      out.

  - id: threads-astray
    severity: warning
    summary: Threads of {instance} run outside its CPUs
    cause: >-
      They compete with another instance. NIXL moves a thread to each node's last core, and the supervisor
      could not move it back.
    fix: Restart the deployment, or use the tmpfs connector, which moves no thread.
    commands:
      - pdctl restart {name}

  - id: threads-stacked
    severity: warning
    summary: The compute threads of {instance} do not have a core each
    cause: >-
      Every step waits for the slowest thread, so two threads on one core halve the speed of all. OpenMP did
      not bind them as planned, and the supervisor could not move them.
    fix: >-
      Check that the cpuset still holds the planned CPUs, and that `env` in the topology sets no
      KMP_AFFINITY, GOMP_CPU_AFFINITY, OMP_PLACES or OMP_NUM_THREADS. Then restart.
    commands:
      - pdctl restart {name}

  - id: memory-astray
    severity: warning
    summary: Much of the memory of {instance} lies on another NUMA node
    cause: Binding was not permitted, or the node was full, so it computes on far memory.
    fix: Free the node's memory or lower `kv_cache`, allow binding (SYS_NICE), and restart.
    commands:
      - pdctl restart {name}

  - id: lscpu-unreadable
    summary: vLLM can't parse this machine's `lscpu`
    match:
      - 'JSONDecodeError|invalid literal for int\(\) with base 10: ''-?''|not supported between instances of ''NoneType'''
    needs:
      - 'lscpu|_get_cpu_list|get_allowed_cpu|_get_autobind'
    cause: >-
      lscpu prints `-` for a CPU that is offline or has no NUMA node, as in many virtual machines, and
      automatic binding reads its output.
    fix: Upgrade vLLM, bring the CPUs online, or give the lists yourself in VLLM_CPU_OMP_THREADS_BIND.

  - id: binding-skipped
    degrades: true
    severity: warning
    summary: NUMA binding was asked for, and is not in effect
    match:
      - 'NUMA binding will be ineffective|Skipping automatic NUMA binding|disabling automatic NUMA binding|numactl args .{0,200} rejected|Bind cpus failed'
    cause: >-
      The process is already confined, or may not set a memory policy, or its workers are forked and not
      spawned.
    fix: >-
      Name the nodes with `--numa-bind-nodes`, set VLLM_WORKER_MULTIPROC_METHOD=spawn, and give a container
      SYS_NICE.

  - id: threads-span-nodes
    degrades: true
    severity: warning
    summary: One rank's CPUs lie on several NUMA nodes
    match:
      - 'All CPUs should be on the same NUMA node'
    cause: A worker binds its memory to one node, so its other threads compute on far memory.
    fix: Give each node a rank of its own in VLLM_CPU_OMP_THREADS_BIND. `pdctl up` writes these lists.

  - id: oneccl-worker-unbound
    summary: oneCCL can't pin its worker thread
    match:
      - 'start_workers: EXCEPTION|failed to start worker #|CCL_WORKER_AFFINITY.{0,80}(?:unexpected|failed|invalid)'
    explains: [oneccl-failed, cpus-not-available]
    cause: By default it takes the host's last cores, which a cpuset or a batch system may have left out.
    fix: Set CCL_WORKER_AFFINITY to CPUs that the command shows, one for each rank.
    commands:
      - 'grep Cpus_allowed_list /proc/self/status'
