"""What a CPU worker of vLLM does to the machine, and demands of it."""

import ctypes
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path

MIB = 2**20
INPUT_QUEUE, REPLY_QUEUE, COLLECTIVE_PER_THREAD = 160 * MIB, 240 * MIB, 4 * MIB
NODES = Path("/sys/devices/system/node")
GNU_OPENMP = "libgomp.so.1"


def cpu_list(text):
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",") if part.strip()]
    return [cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)]


def worker_environments(ranks, data_rank):
    """vLLM never sets a worker's affinity. It only lists the CPUs, for OpenMP to bind its threads to."""
    lists = os.environ.get("VLLM_CPU_OMP_THREADS_BIND")
    if lists in (None, "nobind"):
        return [dict(os.environ)] * ranks
    lists = lists.split("|")[data_rank * ranks :][:ranks]
    if len(lists) != ranks:
        sys.exit(
            f"AssertionError: Given number of CPU id list {lists} doesn't match local world size {ranks}."
        )
    preload, environments = os.environ.get("LD_PRELOAD", ""), []
    for cpus in (list(map(str, cpu_list(part))) for part in lists):
        if "libiomp" in preload:
            own = {
                "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{','.join(cpus)}]",
            }
        else:
            own = {"GOMP_CPU_AFFINITY": " ".join(cpus)}
            own["LD_PRELOAD"] = preload if "libgomp" in preload else GNU_OPENMP
        environments.append({**os.environ, **own, "OMP_NUM_THREADS": str(len(cpus))})
    return environments


class OpenMp:
    """The preloaded library. Intel's also has GNU's entry points."""

    def __init__(self):
        self._library, self._work = ctypes.CDLL(None), ctypes.create_string_buffer(b"x" * MIB)
        # Importing torch asks this, at which Intel's binds the main thread.
        self.threads = self._library.omp_get_max_threads()

    def compute(self):
        self._library.GOMP_parallel(self._library.strlen, self._work, 0, 0)


def cpus_by_node():
    return {int(path.name[4:]): cpu_list((path / "cpulist").read_text()) for path in NODES.glob("node[0-9]*")}


def bind_memory():
    """To the node of the first CPU in the main thread's mask, whatever the plan says. Returns that node."""
    first = min(os.sched_getaffinity(0))
    node = next(node for node, cpus in cpus_by_node().items() if first in cpus)
    numa = ctypes.CDLL("libnuma.so.1")
    numa.numa_parse_nodestring.restype = ctypes.c_void_p
    if numa.numa_available() != -1:
        own, every = (ctypes.c_void_p(numa.numa_parse_nodestring(text)) for text in (b"%d" % node, b"all"))
        numa.numa_migrate_pages(0, every, own)
        numa.numa_set_membind(own)
    return node


def check_free_memory(node, wanted, kv_dir):
    """vLLM does so before it makes a connector. A tmpfs's pages do not count as free."""
    meminfo = dict(re.findall(r"Node \d+ (\S+): +(\d+)", (NODES / f"node{node}/meminfo").read_text()))
    free = (
        sum(int(meminfo[key]) for key in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")) * 1024
    )
    # Stands for a cgroup's limit, to which only the pools on a tmpfs of their own are charged.
    if limit := os.environ.get("STANDIN_MEMORY_LIMIT"):
        free = min(free, int(limit) - shutil.disk_usage(kv_dir).used)
    if wanted > free:
        sys.exit(
            f"ValueError: Available memory on node {node} ({free / 2**30:.2f} GiB) on kv cache allocation "
            f"is less than requested memory for kv ({wanted / 2**30:.2f} GiB)."
        )


def check_shared_memory(wanted):
    """A queue's whole size must be free when it is made, although little of it is ever touched."""
    if wanted > (free := shutil.disk_usage("/dev/shm").free):
        sizes = f"{wanted // MIB} MiB required, {free // MIB} MiB free"
        sys.exit(f"RuntimeError: Insufficient space in /dev/shm for a message queue: {sizes}.")


def start_nixl():
    """It moves the main thread to the last core of every node. Its polling thread inherits that mask."""
    os.sched_setaffinity(0, [max(cpus) for cpus in cpus_by_node().values() if cpus])

    def poll():
        # The real one never sleeps, which would starve the other tests.
        while True:
            until = time.thread_time() + 0.002
            while time.thread_time() < until:
                pass
            time.sleep(0.01)

    threading.Thread(target=poll, daemon=True).start()
