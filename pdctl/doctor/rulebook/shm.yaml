source: vLLM's shm_broadcast.py and csrc/cpu/shm.cpp, NCCL, UCX's mm transports, and public reports.
rules:
  - id: shm-too-small
    summary: /dev/shm is too small
    match:
      - 'Insufficient space in /dev/shm|insufficient shared memory|out of shared memory'
      - 'Error while creating shared memory segment|failed to extend /dev/shm|posix_fallocate failed'
      - 'Not enough memory to write total of|using md posix for \w+: Out of memory'
      - '/dev/shm.{0,100}No space left|No space left.{0,100}(?:/dev/shm|/psm_|/torch_)|unable to (?:write to file </torch_|allocate shared memory)'
      - '(?:ftruncate|mmap) in SHMManager failed|(?:exceeds|larger than) /dev/shm size'
      - 'ncclShm\w+.{0,100}(?:fail|error)|object store is using /tmp instead of /dev/shm|Timed out waiting for mmap file'
      - '(?:exceeds?|not enough|insufficient|too small).{0,40}/dev/shm|/dev/shm.{0,40}(?:too small|is full|not enough|insufficient)|EmptyDir volume .\w*shm\w*. exceeds'
      - 'Insufficient space in \S+ for .{0,200}--shm-size'
    explains: [bus-error, nccl-failed, disk-full, nixl-backend-error]
    cause: >-
      vLLM's message queues, NCCL and UCX all keep their buffers there, and a container gets only 64 MiB by
      default.
    fix: >-
      Start the container with `--shm-size 16g` or `--ipc=host`. On Kubernetes, mount an emptyDir with
      `medium: Memory` at /dev/shm. On a host, delete what dead processes left there, or enlarge it.
    commands:
      - df -h /dev/shm
    cases:
      - settings:
          - '--ipc=host'
        cause: The container uses the host's /dev/shm, which is too small or full.
        fix: >-
          On the host, delete what dead processes left there, or enlarge it with `mount -o remount,size=16G
          /dev/shm`.
        commands:
          - 'df -h /dev/shm'

  - id: shm-full
    probe: shm
    summary: Shared memory ran out of space
    match:
      - 'No space left on device'
      - '\[Errno 14\] Bad address'
    needs:
      - 'SemLock|shared_memory\.py|shm_broadcast|shm_open|shared_offload|_share_f'
    explains: [disk-full]
    cause: >-
      Python's semaphores, shared buffers and offloaded KV are files in /dev/shm, which is full. An engine
      that crashed leaves its files there.
    fix: >-
      Enlarge it (`--shm-size`, `--ipc=host`, or a memory-backed emptyDir), and delete what dead processes
      left there.
    commands:
      - df -h /dev/shm

  - id: bus-error
    probe: shm
    kind: symptom
    summary: A process died of a bus error, which usually means that /dev/shm is full
    match:
      - '\bBus error|\bSIGBUS\b|exit(?:ed with)? ?(?:code|status)[:= ]+(?:135|-7)\b|died \(-7\)'
    cause: >-
      A tmpfs hands out pages only when they are touched, and kills the process if it has none left. Less
      often, a mapped model file was cut short.
    fix: Enlarge /dev/shm (`--shm-size 16g`, `--ipc=host`, or a memory-backed emptyDir).
    commands:
      - df -h /dev/shm
    cases:
      - settings:
          - '--ipc=host'
        summary: A process died of a bus error
        cause: The host's /dev/shm, which the container uses, is full. Or a mapped model file was cut short.
        fix: If /dev/shm is full, delete what dead processes left there. If not, download the model again.
        commands:
          - df -h /dev/shm

  - id: shm-segment-gone
    summary: A shared-memory segment can't be found
    match:
      - 'No such file or directory: ''/?(?:dev/shm/)?(?:psm_|VLLM_|vllm_|sem\.|mp-)|''ShmRingBuffer'' object has no attribute'
      - 'Error while attaching to shared memory segment|(?:open|create) shm in SHMManager failed|unable to open shared memory object'
      - '(?:shm_open|shmat|open)\((?:file_name=|shmid=).{0,100}failed'
      - 'shm_open.{0,40}No such file|Error opening shared memory|Shared memory .{0,40}(?:not found|does not exist)'
    explains: [nccl-failed, nixl-backend-error]
    cause: >-
      The processes don't share one /dev/shm (separate containers or hosts, or one VLLM_HOST_IP on two
      hosts); or its owner died first; or something, such as systemd's RemoveIPC at logout, deleted it.
    fix: >-
      Put the processes in one IPC and PID namespace (one pod, or `--ipc=host --pid=host`), and look for an
      earlier error in the other process.

  - id: shm-proc-link-closed
    summary: UCX can't open its peer's shared memory through /proc
    match:
      - 'open\(file_name=/proc/\d+/fd/\d+.{0,60}failed'
    explains: [shm-segment-gone, nixl-backend-error, nixl-handshake-failed]
    cause: >-
      The posix transport opens a segment as /proc/PID/fd/N of the other process. That fails between different
      users, or different user or PID namespaces, as with two containers.
    fix: Have it use names in a /dev/shm that both share, on both sides.
    commands:
      - 'export UCX_POSIX_USE_PROC_LINK=n'

  - id: shm-not-usable
    summary: Shared memory can't be written
    match:
      - '(?:Permission denied|Read-only file system|File exists).{0,10}(?:/dev/shm|/psm_|/VLLM_|/vllm_)'
      - 'Can''t open SHM\d* failed|lacks a functioning sem_open'
    cause: /dev/shm is read-only or closed to this user, or holds a file of the same name from another run.
    fix: Mount /dev/shm writable with mode 1777, and delete stale files in it.
    commands:
      - ls -ld /dev/shm

  - id: sysv-shm-limit
    summary: System V shared memory has reached its limit
    match:
      - 'shmget\(.{0,100}failed|please check shared memory limits'
    explains: [disk-full, nixl-backend-error]
    cause: >-
      UCX's sysv transport is bound by kernel.shmmni, shmall and shmmax, whatever the size of /dev/shm or the
      disk. Dead processes may have left segments behind.
    fix: Raise the limit that `ipcs -u` shows to be reached, or leave the transport out with UCX_TLS=^sysv.
    commands:
      - 'ipcs -l; ipcs -u'

  - id: huge-pages-refused
    severity: info
    summary: UCX may not use huge pages
    match:
      - 'shmget\(size=\d+ flags=0x[89a-f]\w\w\).{0,100}Operation not permitted'
    cause: >-
      Huge pages in System V memory need the capability IPC_LOCK, or the group in vm.hugetlb_shm_group. UCX
      goes on with ordinary pages, unless it was told to use only huge ones.
    fix: Grant one of them, or set UCX_SYSV_HUGETLB_MODE=n.

  - id: shm-broadcast-waits
    severity: warning
    kind: symptom
    survivable: true
    summary: The engine is waiting for a worker
    match:
      - 'No available (?:shared memory broadcast )?block found in \d+ second'
    cause: >-
      Despite its words, this is seldom a lack of shared memory. A worker is busy compiling or loading, or
      hangs in a collective, or has died.
    fix: >-
      At start, wait. If it goes on, see where the workers are with `py-spy dump`, and try
      `--enforce-eager`.

  - id: shm-buffer-too-small
    summary: An item is larger than vLLM's own shared-memory buffer
    match:
      - 'Not enough space in the data buffer|exceeds max(?:imum)? object size'
    cause: The multimodal processor's cache in shared memory has a fixed size, and a limit for each object.
    fix: >-
      Raise `--mm-processor-cache-gb` and `--mm-shm-cache-max-object-size-mb`, or use
      `--mm-processor-cache-type lru`.

  - id: shm-cleanup-noise
    severity: info
    summary: Python's resource tracker complains of shared memory
    match:
      - 'KeyError: ''/(?:psm_|mp-)\w+'''
    cause: Two processes both gave up the same segment as they ended.
    fix: Nothing to do.

  - id: socket-path-too-long
    summary: The path of vLLM's local socket is too long
    match:
      - 'ipc path .{0,400} is longer than \d+ characters|AF_UNIX path too long'
    cause: The socket lies in the temporary folder, and its whole path may have 107 bytes.
    fix: Use a short folder.
    commands:
      - 'export VLLM_RPC_BASE_PATH=/tmp'

  - id: shm-has-default-size
    severity: warning
    summary: /dev/shm has a container's default size
    match:
      - '^(?:shm|tmpfs) +(?:64M|65536) .{0,40} /dev/shm$'
    cause: 64 MiB is too little for vLLM's message queues and for NCCL.
    fix: >-
      Start the container with `--shm-size 16g` or `--ipc=host`, or mount a memory-backed emptyDir at
      /dev/shm.
