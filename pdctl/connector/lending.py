"""Lend the cores of idle engines to busy ones, by moving the busy ones' spare OpenMP threads.

Each engine describes its team in a file, which it keeps locked for as long as it lives. Where every spare
thread belongs follows from those files alone, and whoever changes one moves the threads of all. So an engine
takes its cores back by itself, whatever has become of the borrower. It imports neither torch nor vLLM.
"""

import itertools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .pool import TEAM, create_locked, live_files


@dataclass(frozen=True)
class Team:
    pid: int  # the worker's
    role: str
    cpus: Sequence[int]  # its own, one for each of its first threads
    borrow_cpus: Sequence[int]  # those that it may borrow
    spare_threads: Sequence[int]  # the others' ids, in OpenMP's order
    sibling_cpus: Sequence[int] = ()  # its own cores' second hardware threads
    is_busy: bool = False


class TeamFile:
    """Its first byte says whether the engine is busy, so that a change is one atomic write."""

    def __init__(self, folder: Path, team: Team) -> None:
        self._path, self.descriptor = create_locked(folder, TEAM)
        self.is_busy = True
        fields = {name: value for name, value in vars(team).items() if name != "is_busy"}
        os.write(self.descriptor, b"1" + json.dumps(fields).encode())

    def set_busy(self, is_busy: bool) -> None:
        self.is_busy = is_busy
        os.pwrite(self.descriptor, b"1" if is_busy else b"0", 0)

    def remove(self) -> None:
        os.close(self.descriptor)
        self._path.unlink(missing_ok=True)


def read_teams(folder: Path) -> list[Team]:
    """For an engine that is dead or still starts, the supervisor keeps one."""
    teams = []
    for path in live_files(folder, TEAM):
        # It has just been removed, is not written yet, or has the fields of another release.
        with suppress(OSError, ValueError, TypeError):
            data = path.read_bytes()
            teams.append(Team(**json.loads(data[1:]), is_busy=data[:1] == b"1"))
    return teams


def borrowed_cpus(teams: Sequence[Team]) -> dict[int, list[int]]:
    """By worker. Each idle core goes to the busy engine that has least for its size."""
    borrowed: dict[int, list[int]] = {team.pid: [] for team in teams}
    busy = [(team, set(team.borrow_cpus)) for team in teams if team.is_busy]
    in_use = {cpu for team, _ in busy for cpu in team.cpus}
    for cpu in sorted({cpu for team in teams for cpu in team.cpus} - in_use):
        takers = [
            team for team, may in busy if cpu in may and len(borrowed[team.pid]) < len(team.spare_threads)
        ]
        if takers:
            borrowed[min(takers, key=lambda team: len(borrowed[team.pid]) / len(team.cpus)).pid].append(cpu)
    return borrowed


def settle(folder: Path) -> list[Team]:
    """Put every spare thread where it belongs. It takes no lock, which a frozen process could hold."""
    teams, settled = read_teams(folder), None
    while (
        teams != settled
    ):  # else another engine changed its file meanwhile, and we may have undone its moves
        borrowed = borrowed_cpus(teams)
        for team in teams:
            _move_spare_threads(team, borrowed[team.pid])
        settled, teams = teams, read_teams(folder)
    return teams


def _move_spare_threads(team: Team, borrowed: Sequence[int]) -> None:
    """Those without a borrowed core share the others. The main thread's, which does most, comes last."""
    shared = itertools.cycle([*team.sibling_cpus, *borrowed, *reversed(team.cpus)])
    for thread, cpu in zip(team.spare_threads, itertools.chain(borrowed, shared), strict=False):
        wanted = {cpu}
        with suppress(OSError):  # a thread that has ended may have passed its id on to a stranger
            if os.sched_getaffinity(thread) != wanted and Path(f"/proc/{team.pid}/task/{thread}").exists():
                os.sched_setaffinity(thread, wanted)
