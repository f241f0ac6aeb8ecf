"""Where the connector's own threads run."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path


def rank_cpus() -> set[int]:
    """The cores that vLLM has listed for this worker's OpenMP threads, which may not exist yet."""
    for name in ("KMP_AFFINITY", "GOMP_CPU_AFFINITY", "OMP_PLACES"):
        if listed := re.search(r"(?:^|[\[{])(\d+(?:[, ]\d+)*)(?:$|[\]}]$)", os.environ.get(name, "")):
            return set(map(int, re.split("[, ]", listed[1])))
    return os.sched_getaffinity(0)


def set_up_thread(cpus: set[int]) -> None:
    """By its name, the pinning check tells it from a compute thread."""
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text(threading.current_thread().name)
