"""Dealing cores to an engine's ranks. A pod's launcher runs a copy, so it uses only the standard library."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

Core = TypeVar("Core")
CORES_TO_AFFORD_SERVICE = (6, 24)  # a rank's cores, from which the API server and then the scheduler get one


def deal(
    runs: Sequence[tuple[Core, ...]], ranks: int, speed: Callable[[tuple[Core, ...]], float] = len
) -> list[tuple[Core, ...]]:
    """Each rank's cores, within one of the runs. There must be a core for each rank."""
    loads = [0] * len(runs)
    for _ in range(ranks):
        open_runs = (i for i, run in enumerate(runs) if loads[i] < len(run))
        # Of two runs that would serve it equally, the emptier, so that no cores stay idle for nothing.
        loads[max(open_runs, key=lambda i: (speed(runs[i]) / (loads[i] + 1), -loads[i]))] += 1
    return [
        run[i * len(run) // load : (i + 1) * len(run) // load]
        for run, load in zip(runs, loads, strict=True)
        for i in range(load)
    ]


def team_size(cores: Sequence[int], polls: bool) -> tuple[int, bool]:
    """Given each rank's cores: its OpenMP threads, and whether its last core goes to NIXL's polling thread.

    Ranks wait for each other at every layer, so all teams are equal. What is left serves requests.
    """
    has_poll_core = polls and min(cores) > 1
    smallest = min(cores) - has_poll_core
    wanted = sum(smallest >= enough for enough in CORES_TO_AFFORD_SERVICE)
    surplus = sum(cores) - min(cores) * len(cores)
    return smallest - math.ceil(max(0, wanted - surplus) / len(cores)), has_poll_core
