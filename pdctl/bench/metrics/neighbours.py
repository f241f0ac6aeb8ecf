"""How much of the engines' cores went to other programs, or to other guests of a virtual machine's host."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic

import psutil

from pdctl.bench.report.figures import percent
from pdctl.host.activity import read_cpu_times

SHORTEST_SECONDS = 2.0  # the kernel counts in ticks
STEADY = 0.15  # of the cores: the most by which two turns may differ


def _others_seconds(cpus: Collection[int]) -> float:
    """Since an arbitrary moment. The deployments are this process's descendants."""
    seconds = sum(each.busy + each.stolen for cpu, each in read_cpu_times().items() if cpu in cpus)
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if any(cpu in cpus for cpu in process.cpu_affinity()):
                seconds -= sum(process.cpu_times()[:4])  # with its children that have ended
    return seconds


@contextmanager
def watching(cpus: Collection[int], shares: list[float]) -> Iterator[None]:
    """Adds the others' share of `cpus` during the block to `shares`."""
    started, before = monotonic(), _others_seconds(cpus)
    yield
    if cpus and (seconds := monotonic() - started) >= SHORTEST_SECONDS:
        shares.append(min(1, max(0, (_others_seconds(cpus) - before) / seconds / len(cpus))))


def load_change(shares: Sequence[float]) -> str:
    """In words, or nothing if the load was steady."""
    if not shares or max(shares) - min(shares) <= STEADY:
        return ""
    taken = f"{percent(min(shares))} of the cores in one turn and {percent(max(shares))} in another"
    return f"the machine's load changed, as other work took {taken}"
