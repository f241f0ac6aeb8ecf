"""The log, written in batches by a thread, so that a full pipe or a slow disk never stalls a stream."""

import os
import threading
import time
from collections import deque
from contextlib import suppress

FLUSH_SECONDS = 0.1
MAX_BACKLOG = 20_000  # lines; beyond this the oldest are dropped


class LogWriter:
    def __init__(self, descriptor: int = 2) -> None:
        self._descriptor = descriptor
        self._lines: deque[str] = deque(maxlen=MAX_BACKLOG)
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="log", daemon=True)
        self._writer.start()
        self.write = self._lines.append

    def close(self) -> None:
        self._closed.set()
        self._writer.join(timeout=2)

    def _write_until_closed(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        if not self._lines:
            return
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime())
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        data = (stamp + f"\n{stamp}".join(lines) + "\n").encode(errors="replace")
        with suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]
