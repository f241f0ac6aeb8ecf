"""Give each compute thread of an engine a planned core of its own, and keep its other threads nearby.

vLLM lists a worker's cores for OpenMP, which binds its own threads. That fails quietly: OpenMP drops listed
CPUs that the worker's inherited mask lacks, and NIXL moves the main thread, which also computes.
"""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pdctl.plan.result import Instance
from pdctl.runtime.system.processes import title

# OpenMP's threads keep the name that the main thread had at their birth. Most helpers name themselves.
_INHERITED_NAME = re.compile(r"python|pt_main|VLLM|openmp")
# OpenMP deals work out evenly, so a thread with less than this share of the busiest one's time is a helper.
_COMPUTE_SHARE = 0.25


@dataclass(frozen=True)
class Thread:
    id: int
    name: str
    cpus: frozenset[int]
    ticks: int  # of CPU time


@dataclass(frozen=True)
class Pinning:
    repinned: int = 0  # threads that were on the wrong CPUs, and are back
    stray: int = 0  # outside the instance's CPUs, and can't be moved
    stacked: int = 0  # compute threads that have no core of their own, and can't be moved
    idle_cpus: frozenset[int] = frozenset()  # planned for compute threads, and without one


def worker_rank(instance: Instance, name: str) -> int | None:
    """Where the plan's `rank_` fields list the process of this title, if it is a worker that they list."""
    if not name.startswith("Worker"):
        return None
    place = {kind: int(number) for kind, number in re.findall(r"_([A-Z]+)(\d+)", name)}
    workers = len(instance.rank_cpus)
    rank = place.get("DP", 0) * (workers // instance.data_parallel)
    rank += place.get("PP", 0) * instance.tensor_parallel + place.get("TP", 0)
    return rank if rank < workers else None


def pin(instance: Instance, tree: Iterable[psutil.Process], spare: Collection[int] = ()) -> Pinning:
    """For an engine that has computed something, so that all of its threads exist."""
    planned = set(instance.cpus)
    repinned = stray = stacked = 0
    idle = {cpu for cores in instance.rank_cpus for cpu in cores}
    for process in tree:
        threads, rank = _unlent_threads(instance, process.pid, spare), worker_rank(instance, title(process))
        own_core: dict[int, int] = {}
        if rank is None:
            # The API server and the scheduler keep off the compute cores, where some are set aside for them.
            home = set(instance.service_cpus if instance.rank_cpus else ()) or planned
        else:
            home = set(instance.rank_cpus[rank])
            poll_cpu = instance.rank_poll_cpus[rank] if instance.rank_poll_cpus else None
            own_core = assign_cores(process.pid, threads, instance.rank_cpus[rank], poll_cpu)
        for thread in threads:
            core = own_core.get(thread.id)
            wanted, has_left = home if core is None else {core}, not thread.cpus <= planned
            if thread.cpus <= wanted:
                idle.discard(core)
            elif _move(thread, wanted):
                idle.discard(core)
                repinned += has_left or core is not None
            else:
                stray += has_left
                stacked += core in home
    return Pinning(repinned, stray, stacked, frozenset(idle))


def assign_cores(
    main_id: int, threads: Sequence[Thread], cores: Sequence[int], poll_cpu: int | None
) -> dict[int, int]:
    """By thread, the CPU that it should have to itself. A core stays out if no thread could be its own."""
    main_name = next((thread.name for thread in threads if thread.id == main_id), "")
    unplaced = [
        thread
        for thread in sorted(threads, key=lambda thread: -thread.ticks)
        if thread.id != main_id and (thread.name == main_name or _INHERITED_NAME.match(thread.name))
    ]
    assigned, busiest = {main_id: cores[0]}, 0
    for core in cores[1:]:
        if bound := next((thread for thread in unplaced if thread.cpus == {core}), None):
            unplaced.remove(bound)
            assigned[bound.id], busiest = core, max(busiest, bound.ticks)
    if poll_cpu is not None and unplaced:
        assigned[unplaced.pop(0).id] = poll_cpu  # it spins, so no other thread has more time
    busiest = max([busiest, 1, *(thread.ticks for thread in unplaced)])
    computing = [thread.id for thread in unplaced if thread.ticks >= _COMPUTE_SHARE * busiest]
    vacant = [core for core in cores if core not in assigned.values()]
    return assigned | dict(zip(computing, vacant, strict=False))


def _unlent_threads(instance: Instance, pid: int, spare: Collection[int]) -> list[Thread]:
    """Lending places the `spare` ones, so they are left alone unless they are where it never puts one."""
    allowed = {*instance.cpus, *instance.borrow_cpus}
    return [thread for thread in read_threads(pid) if thread.id not in spare or not thread.cpus <= allowed]


def read_threads(pid: int) -> list[Thread]:
    threads = []
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError, IndexError):  # it has just ended
                head, _, tail = (task / "stat").read_text(errors="replace").rpartition(")")
                fields, number = tail.split(), int(task.name)
                cpus, ticks = frozenset(os.sched_getaffinity(number)), int(fields[11]) + int(fields[12])
                threads.append(Thread(number, head.partition("(")[2], cpus, ticks))
    return threads


def _move(thread: Thread, cpus: set[int]) -> bool:
    try:
        os.sched_setaffinity(thread.id, cpus)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return True
