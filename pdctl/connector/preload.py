"""Import vLLM ahead of a start, and tell later whether those imports are still good."""

import ctypes
import gc
import importlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .threads import rank_cpus

# Without privileges a process can't take back a low priority, and its engine would inherit it. So it sleeps.
_PACED_SHARE = 0.1
_MFD_CLOEXEC = 1


class SpareError(Exception):
    def __init__(self, reason: str, *, is_outdated: bool = False) -> None:
        super().__init__(reason)
        self.is_outdated = is_outdated


class Preloaded:
    """What one process has imported, or its parent had before the fork."""

    def __init__(self, *, is_paced: bool) -> None:
        self.is_paced = is_paced
        self._failure = ""
        self._printed = b""
        self._folders = list(sys.path)
        self._packages = _packages(self._folders)
        self._files: dict[str, int | None] = {}

    def load(self, imports: Sequence[str], line: socket.socket) -> None:
        """Each is MODULE or MODULE:FUNCTION, and the first is the server. `line` brings its job."""
        _unregister_openmp()  # a fork registers at once
        if not imports:
            return
        # Pythons that were built for an old glibc, as conda's are, have no os.memfd_create.
        output = ctypes.CDLL(None).memfd_create(b"output", _MFD_CLOEXEC)
        pacer = _Pacer(line, _PACED_SHARE if self.is_paced else 1)
        for number in (1, 2):
            os.dup2(output, number)
        gc.disable()
        sys.meta_path.insert(0, pacer)
        try:
            for module, _, function in (name.partition(":") for name in imports):
                imported = importlib.import_module(module)
                if function:
                    getattr(imported, function)()
        except Exception as error:
            self._failure = f"its imports failed with {type(error).__name__}"
        sys.meta_path.remove(pacer)
        _unregister_openmp()
        # A collection would write to every object, and so copy the pages that forks share.
        gc.freeze()
        gc.enable()
        self._failure = self._failure or _side_effect()
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        self._files = _times(file for file in files if isinstance(file, str))
        sys.modules.pop(imports[0], None)  # it is run again, as __main__
        self._printed = os.pread(output, os.fstat(output).st_size, 0)
        os.close(output)

    def check(self) -> None:
        if _packages(self._folders) != self._packages or _times(self._files) != self._files:
            raise SpareError("the engine's packages have changed", is_outdated=True)
        if self._failure:
            raise SpareError(self._failure)

    def resume(self) -> None:
        """The log gets what the imports printed, since doctor reads their warnings."""
        sys.stderr.buffer.write(self._printed)
        sys.stderr.flush()
        importlib.invalidate_caches()


def bind_openmp() -> None:
    """Intel's and LLVM's OpenMP took a worker's cores at the fork, and get vLLM's other settings here.

    It must be bound by now: vLLM binds a worker's memory to the node of the first CPU that it may run on.
    """
    if "proclist" in os.environ.get("KMP_AFFINITY", ""):
        openmp, cpus = ctypes.CDLL(None), rank_cpus()
        for name in {"KMP_BLOCKTIME", "KMP_TPAUSE"}.intersection(os.environ):
            openmp.kmp_set_defaults(f"{name}={os.environ[name]}".encode())
        if openmp.omp_get_max_threads() != len(cpus) or not os.sched_getaffinity(0) <= cpus:
            raise SpareError("OpenMP did not take the worker's cores")


class _Pacer:
    """An import hook that finds nothing. It sleeps between modules, until the process is needed."""

    def __init__(self, line: socket.socket, share: float) -> None:
        self._line, self._share, self._since = line, share, time.thread_time()

    def find_spec(self, *_: object) -> None:
        pause = max(0, time.thread_time() - self._since) * (1 / self._share - 1)
        if select.select([self._line], [], [], pause)[0] and not self._line.recv(1, socket.MSG_PEEK):
            _unregister_openmp()
            os._exit(0)  # nobody wants it any more
        self._since = time.thread_time()


def _unregister_openmp() -> None:
    """Intel's removes this file only at an orderly exit, which a waiting process never has."""
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink(missing_ok=True)


def _side_effect() -> str:
    if threading.active_count() > 1:
        return "its imports started a thread"
    devices = (sys.modules.get(f"torch.{kind}") for kind in ("cuda", "xpu", "npu"))
    return "its imports opened a device" if any(each and each.is_initialized() for each in devices) else ""


def _packages(folders: Iterable[str]) -> dict[str, int | None]:
    return _times(str(path) for folder in folders for path in Path(folder).glob("*-info"))


def _times(paths: Iterable[str]) -> dict[str, int | None]:
    times: dict[str, int | None] = dict.fromkeys(paths)
    for path in times:
        with suppress(OSError):
            times[path] = Path(path).stat().st_mtime_ns
    return times
