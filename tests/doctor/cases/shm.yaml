shm-too-small:
  - |
    RuntimeError: Insufficient space in /dev/shm for the ring buffer: 240 MiB required, 12 MiB free.
shm-full:
  - |
    sl = self._semlock = _multiprocessing.SemLock(
    OSError: [Errno 28] No space left on device
bus-error:
  - |
    Fatal Python error: Bus error
shm-segment-gone:
  - |
    FileNotFoundError: [Errno 2] No such file or directory: '/psm_1a2b3c4d'
shm-not-usable:
  - |
    FileExistsError: [Errno 17] File exists: '/VLLM_OBJECT_STORAGE_SHM_BUFFER'
shm-broadcast-waits:
  - |
    INFO No available shared memory broadcast block found in 60 seconds.
