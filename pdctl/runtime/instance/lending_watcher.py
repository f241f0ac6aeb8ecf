"""python -m ... FOLDER PID:DESCRIPTOR ...: say in each worker's team file whether it is running."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pdctl.connector.lending import settle, write_busy

_BUSY_POLL_SECONDS = 0.01  # less than a token gap
_IDLE_POLL_SECONDS = 0.25  # nothing is lent then
_QUIET_SECONDS = 0.1  # a worker that has not been seen running for so long is idle


def watch(folder: Path, descriptors: dict[int, int]) -> None:
    ran_at, busy = dict.fromkeys(descriptors, time.monotonic()), set(descriptors)
    while True:
        now = time.monotonic()
        for pid in descriptors:
            with suppress(psutil.Error):
                if psutil.Process(pid).status() == psutil.STATUS_RUNNING:
                    ran_at[pid] = now
        was_busy, busy = busy, {pid for pid, at in ran_at.items() if now - at < _QUIET_SECONDS}
        if busy != was_busy:
            for pid, descriptor in descriptors.items():
                write_busy(descriptor, pid in busy)
            settle(folder)
        time.sleep(_BUSY_POLL_SECONDS if busy else _IDLE_POLL_SECONDS)


if __name__ == "__main__":
    pairs = (word.split(":") for word in sys.argv[2:])
    watch(Path(sys.argv[1]), {int(pid): int(descriptor) for pid, descriptor in pairs})
