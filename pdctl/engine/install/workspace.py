"""A scratch folder beside the engine, whose environment replaces the engine only once it works."""

import fcntl
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pdctl.engine.install.request import Progress
from pdctl.engine.locate import installed_dir
from pdctl.paths import data_dir

_REPLACED = "replaced"


@contextmanager
def workspace(progress: Progress) -> Iterator[Path]:
    """One install at a time. The folder goes away however the install ends, or else with the next one."""
    data_dir().mkdir(parents=True, exist_ok=True)
    scratch = data_dir() / "installing"
    with (data_dir() / "install.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress.step("Waiting for another `pdctl install`")
            fcntl.flock(lock, fcntl.LOCK_EX)
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
        for number, handler in handlers.items():
            if handler == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
                signal.signal(number, lambda received, _: sys.exit(128 + received))
        try:
            _clear(scratch)
            scratch.mkdir()
            yield scratch
        finally:
            _clear(scratch)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def publish(environment: Path, scratch: Path) -> None:
    if installed_dir().exists() or installed_dir().is_symlink():
        installed_dir().rename(scratch / _REPLACED)
    environment.rename(installed_dir())


def _clear(scratch: Path) -> None:
    # Stopped between the two renames: the old engine goes back.
    if (scratch / _REPLACED).exists() and not installed_dir().exists():
        (scratch / _REPLACED).rename(installed_dir())
    shutil.rmtree(scratch, ignore_errors=True)
