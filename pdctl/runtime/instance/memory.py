"""Which NUMA nodes hold an engine's memory."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from pdctl.plan.result import Instance
from pdctl.runtime.instance.pinning import worker_rank
from pdctl.runtime.system.processes import title

# Some always lies elsewhere: libraries' pages are wherever they were first read.
_TOLERATED_SHARE = 0.1


@dataclass(frozen=True)
class MemoryPlacement:
    by_node: dict[str, int] = field(default_factory=dict)  # bytes
    misplaced: dict[str, int] = field(default_factory=dict)  # by worker, the bytes off its planned node


def locate_memory(instance: Instance, tree: Iterable[psutil.Process]) -> MemoryPlacement:
    totals: Counter[str] = Counter()
    misplaced = {}
    for process in tree:
        with suppress(OSError):
            numa_maps = Path(f"/proc/{process.pid}/numa_maps").read_text(errors="replace")
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            held, rank = bytes_by_node(numa_maps, maps), worker_rank(instance, title(process))
            totals += held
            if rank is not None:
                elsewhere = held.total() - held[str(instance.rank_nodes[rank])]
                if elsewhere > _TOLERATED_SHARE * held.total():
                    misplaced[title(process)] = elsewhere
    return MemoryPlacement(dict(sorted(totals.items())), misplaced)


def bytes_by_node(numa_maps: str, maps: str) -> Counter[str]:
    """Of a process's private memory, and of its own KV pool: it maps its peers' only to read."""
    own_pools = set(re.findall(r"^(\w+)-\w+ rw-s .*\.(?:pool|cache)$", maps, re.MULTILINE))
    held: Counter[str] = Counter()
    for line in numa_maps.splitlines():
        is_own = " anon=" in line or line.partition(" ")[0] in own_pools
        if is_own and (page := re.search(r"kernelpagesize_kB=(\d+)", line)):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                held[node] += int(pages) * int(page[1]) * 1024
    return held
