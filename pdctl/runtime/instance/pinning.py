"""Check every thread of an engine against the plan, and put it back where it has left."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pdctl.plan.result import Instance
from pdctl.runtime.system.processes import title


@dataclass(frozen=True)
class Pinning:
    repinned: int = 0  # had left the instance's CPUs, and are back
    stray: int = 0  # are outside them, and can't be moved


def pin(instance: Instance, tree: Iterable[psutil.Process]) -> Pinning:
    planned = set(instance.cpus)
    repinned = stray = 0
    for process in tree:
        for thread, cpus, home in _misplaced(instance, process):
            try:
                os.sched_setaffinity(thread, home)
                repinned += not cpus <= planned
            except ProcessLookupError:
                pass
            except OSError:
                stray += not cpus <= planned
    return Pinning(repinned, stray)


def _misplaced(instance: Instance, process: psutil.Process) -> list[tuple[int, set[int], set[int]]]:
    """(thread, where it may run now, where it belongs) for each thread that must move."""
    threads = _affinities(process.pid)
    worker = re.match(r"Worker(?:.*?TP(\d+))?", title(process))
    if not worker or not instance.rank_cpus:
        # The API server and the scheduler keep off the OpenMP teams, where cores are set aside for them.
        aside = instance.rank_cpus and (process.pid in threads) and _is_service(process)
        home = set(instance.service_cpus if aside and instance.service_cpus else instance.cpus)
        return [(thread, cpus, home) for thread, cpus in threads.items() if not cpus <= home]

    rank = min(int(worker[1] or 0), len(instance.rank_cpus) - 1)
    team = instance.rank_cpus[rank]
    poll = set(instance.poll_cpus[rank : rank + 1] or instance.poll_cpus)
    # NIXL moves the main thread, which also computes, to the last core of every node. The polling thread
    # that it then starts inherits that mask.
    main = threads.pop(process.pid, set(team))
    moves = [] if main <= set(team) else [(process.pid, main, {team[0]})]
    for thread, cpus in threads.items():
        if not cpus <= set(instance.cpus) or (moves and cpus == main):
            moves.append((thread, cpus, poll or set(team)))
    return moves


def _is_service(process: psutil.Process) -> bool:
    """Not a worker that has yet to take its title: OpenMP may already have bound it."""
    with suppress(psutil.Error):
        return bool(title(process)) or os.getsid(process.pid) == process.pid
    return False


def _affinities(pid: int) -> dict[int, set[int]]:
    threads = {}
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                threads[int(task.name)] = os.sched_getaffinity(int(task.name))
    return threads


def memory_by_node(instance: Instance, tree: Iterable[psutil.Process]) -> dict[str, int]:
    """The engine's private memory and its own KV pool, by the node that holds the pages."""
    totals: Counter[str] = Counter()
    for process in tree:
        with suppress(OSError):
            for line in Path(f"/proc/{process.pid}/numa_maps").read_text(errors="replace").splitlines():
                ours = " anon=" in line or (instance.role == "prefill" and ".pool " in line)
                if ours and (page := re.search(r"kernelpagesize_kB=(\d+)", line)):
                    for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                        totals[node] += int(pages) * int(page[1]) * 1024
    return dict(sorted(totals.items()))
