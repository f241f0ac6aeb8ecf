"""A worker's queue of writes to the disk cache. A step only adds to it, and a thread feeds the writer.

No block is held for the writer. If it lags, the blocks are reused or the queue overflows, and it skips them.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from .block_files import BlockFiles
from .blocks import Geometry
from .disk_writer import Writer
from .messages import Hit, Save
from .pool import WRITES, create_locked, live_files
from .threads import rank_cpus, set_up_thread

_MOST_JOBS = 256

Job = tuple[Save | Hit | None, Path | None]  # with the engine's index


class Saver:
    def __init__(
        self, folder: Path, files: BlockFiles, geometry: Geometry, warn: Callable[[str], None]
    ) -> None:
        self._files, self._geometry, self._warn = files, geometry, warn
        self._path, self._marker = create_locked(folder, WRITES)
        self._jobs: dict[object, Job] = {}
        self._changed, self._is_closed = threading.Condition(), False
        self._counts: deque[Mapping[str, int]] = deque()
        self._error = ""
        self.add(None)
        threading.Thread(target=self._feed, args=(rank_cpus(),), name="kv-save", daemon=True).start()

    def add(self, job: Save | Hit | None, index: Path | None = None) -> None:
        with self._changed:
            # A request's later save covers its earlier one, and takes its place in the queue.
            self._jobs[job.topic if isinstance(job, Save) else object()] = job, index
            if len(self._jobs) > _MOST_JOBS:
                del self._jobs[next(iter(self._jobs))]
                self._counts.append({"disk_dropped_writes": 1})
            with suppress(OSError):
                os.pwrite(self._marker, b"%d" % os.getpid(), 0)
            self._changed.notify()

    def take_counts(self) -> Iterator[Mapping[str, int]]:
        while self._counts:
            yield self._counts.popleft()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._path.unlink(missing_ok=True)

    def _feed(self, cpus: set[int]) -> None:
        """A writer that has died is replaced for the next job."""
        set_up_thread(cpus)
        while job := self._next():
            try:
                with ExitStack() as stack:
                    ask = self._start_writer(stack)
                    while job:
                        self._note(*ask(job))
                        job = self._next()
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self._note({"disk_failed_writes": 1}, f"its writer has ended: {error}")

    def _next(self) -> Job | None:
        with self._changed:
            if not self._jobs:
                os.ftruncate(self._marker, 0)
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            return None if self._is_closed else self._jobs.pop(next(iter(self._jobs)))

    def _start_writer(self, stack: ExitStack) -> Callable[[Job], tuple[Mapping[str, int], str]]:
        memory = stack.enter_context(Path("/proc/self/mem").open("rb")).fileno()  # noqa: SIM115
        root = Path(__file__).parents[__name__.count(".")]
        code = f"import sys; sys.path.insert(0, sys.argv[1]); from {Writer.__module__} import main; main()"
        # The libraries that vLLM preloads would bind it to the core of the worker's main thread.
        env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        pipe = subprocess.PIPE
        argv = [sys.executable, "-I", "-S", "-c", code, str(root)]
        process = stack.enter_context(
            subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=env, pass_fds=[memory])
        )
        with suppress(OSError):  # the scheduler may have cores on which nothing computes
            os.sched_setaffinity(process.pid, os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
        jobs, replies = process.stdin, process.stdout
        assert jobs and replies
        pickle.dump(Writer(self._files, self._geometry, memory), jobs)

        def ask(job: Job) -> tuple[Mapping[str, int], str]:
            pickle.dump(job, jobs)
            jobs.flush()
            counts, error = pickle.load(replies)
            return counts, error

        return ask

    def _note(self, counts: Mapping[str, int], error: str) -> None:
        self._counts.append(counts)
        if error and not self._error:
            self._warn(f"Can't write to the disk cache in {self._files.store.root}: {error}")
        if error or counts.get("disk_written_bytes"):
            self._error = error


def busy_workers(folder: Path) -> set[int]:
    """The ids of the processes that have blocks left to write. Killing one loses those, and nothing else."""
    found = set()
    for path in live_files(folder, WRITES):
        with suppress(OSError, ValueError):
            found.add(int(path.read_bytes()))
    return found
