"""A worker's side of lending: say when it is busy, and choose each step's number of threads."""

import ctypes
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from . import LENDING_VARIABLE
from .folder import ensure_private
from .lending import Team, TeamFile, borrowed_cpus, read_teams, settle
from .token_gap import can_double

_POLL_SECONDS = 0.01


class Borrower:
    """For the thread that computes. `on_resize` is called whenever the number of threads has changed."""

    def __init__(self, on_resize: Callable[[], None]) -> None:
        settings = json.loads(os.environ[LENDING_VARIABLE])
        self._folder = Path(settings["path"])
        self._openmp, self._on_resize = ctypes.CDLL(None), on_resize
        cpus, borrow_cpus = settings["cpus"], settings["borrow_cpus"]
        if not hasattr(self._openmp, "kmp_get_blocktime"):  # GNU's, whose threads don't last
            borrow_cpus = []
        spare = self._thread_ids(len(cpus) + len(borrow_cpus))[len(cpus) :]
        self._team = Team(os.getpid(), settings["role"], cpus, borrow_cpus, spare, settings["sibling_cpus"])
        ensure_private(self._folder)
        self._file = TeamFile(self._folder, self._team)
        self._teams: list[Team] = []
        self._threads = len(cpus)

    def begin_step(self) -> None:
        if not self._file.is_busy or read_teams(self._folder) != self._teams:
            self._file.set_busy(True)
            self._teams = settle(self._folder)
            if (threads := self._wanted_threads()) != self._threads:
                self._threads = threads
                self._openmp.omp_set_num_threads(threads)
                self._on_resize()

    def skip_step(self) -> None:
        """vLLM sends an empty step after its last request, and more for as long as a lease lasts."""
        if self._file.is_busy:
            self.lend()
        elif self._team.role == "prefill":
            time.sleep(_POLL_SECONDS)  # else they would come a thousand a second, on a core that is lent

    def lend(self) -> None:
        self._file.set_busy(False)
        settle(self._folder)

    def _wanted_threads(self) -> int:
        """One a core. A prefill's step is long, so it keeps two a core for those that fall idle meanwhile."""
        team = self._team
        own, borrowed = len(team.cpus), len(borrowed_cpus(self._teams).get(team.pid, ()))
        lendable = {cpu for peer in self._teams for cpu in peer.cpus}.intersection(team.borrow_cpus)
        if team.role == "prefill" and not borrowed and can_double(own, len(lendable)):
            return own + min(own, len(lendable))
        return own + borrowed

    def _thread_ids(self, count: int) -> list[int]:
        """Starts that many. Intel's and LLVM's OpenMP keep them for good, and have GNU's entry points."""
        ids = {}

        def report(_: object) -> None:
            ids[self._openmp.omp_get_thread_num()] = threading.get_native_id()

        self._openmp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(report), None, count, 0)
        return [ids[number] for number in sorted(ids)]
