shm-too-small:
  - |
    System memory request exceeds memory available in /dev/shm.
  - |
    RuntimeError: Insufficient space in /dev/shm for the ring buffer: 240 MiB required, 12 MiB free.
shm-full:
  - |
    sl = self._semlock = _multiprocessing.SemLock(
    OSError: [Errno 28] No space left on device
  - |
    File "/env/vllm/shared_offload_region.py", line 1, in __init__
    OSError: [Errno 14] Bad address
bus-error:
  - |
    Fatal Python error: Bus error
shm-segment-gone:
  - |
    FileNotFoundError: [Errno 2] No such file or directory: '/psm_1a2b3c4d'
shm-not-usable:
  - |
    OMP: Error #179: Function Can't open SHM2 failed:
  - |
    FileExistsError: [Errno 17] File exists: '/VLLM_OBJECT_STORAGE_SHM_BUFFER'
shm-broadcast-waits:
  - |
    INFO No available shared memory broadcast block found in 60 seconds.
shm-buffer-too-small:
  - |
    ValueError: Serialized object size (200000000 bytes) exceeds max object size (134217728 bytes)
shm-cleanup-noise:
  - |
    KeyError: '/psm_0a1b2c'
socket-path-too-long:
  - |
    zmq.error.ZMQError: ipc path "/a/b" is longer than 107 characters
shm-has-default-size:
  - |
    shm   64M  1M  63M  2% /dev/shm
sysv-shm-limit:
  - |
    sys.c:900 UCX  ERROR shmget(size=8192 flags=0x7b0) for a pool failed: No space left on device
huge-pages-refused:
  - |
    sys.c:900 UCX  ERROR shmget(size=2097152 flags=0xfb0) for a pool failed: Operation not permitted
shm-proc-link-closed:
  - |
    mm_posix.c:200 UCX  ERROR open(file_name=/proc/77/fd/9 flags=0x0) failed: No such file or directory
