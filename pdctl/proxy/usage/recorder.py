"""Sums requests' usage in memory. A thread adds it to the file, so no request ever waits for a disk."""

import threading
from collections.abc import Iterable, Sequence
from operator import add, sub
from pathlib import Path
from time import time

from pdctl.errors import PdctlError
from pdctl.proxy.log import LogWriter
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.usage import store

WRITE_SECONDS = 0.25
SWEEP_SECONDS = 0.4  # a crash loses about the sum of these two
CLOSE_SECONDS = store.LOCK_SECONDS + 1

_Sums = dict[tuple[int, str, str], Sequence[int]]


class UsageRecorder:
    def __init__(self, file: str, log: LogWriter, totals: dict[str, int]) -> None:
        self._path, self._log, self._totals = Path(file).expanduser(), log, totals
        self._new: _Sums = {}
        self._unsaved: _Sums = {}  # the thread's own
        self._fault = ""
        self._swept_at = 0.0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="usage", daemon=True)
        self._writer.start()

    def note(self, record: RequestRecord, *, has_failed: bool = False) -> None:
        """Adds what has changed since the last call for this request."""
        counts = (1, int(has_failed), record.prompt_tokens, record.cached_tokens, record.answer_tokens)
        if counts == (earlier := record.recorded):
            return
        record.recorded = counts
        key = (int(time()) // store.DAY * store.DAY, record.client, record.model)
        with self._lock:
            _add(self._new, key, tuple(map(sub, counts, earlier)) if earlier else counts)

    def sweep(self, under_way: Iterable[RequestRecord], now: float) -> None:
        """Adds running requests' tokens so far, or a crash would lose all of a long answer."""
        if now - self._swept_at >= SWEEP_SECONDS:
            self._swept_at = now
            for record in under_way:
                if record.prompt_tokens or record.answer_tokens:
                    self.note(record)

    def close(self) -> None:
        self._closed.set()
        self._writer.join(CLOSE_SECONDS)
        if self._unsaved or self._new:
            self._log.write(f"warning: the latest usage is lost, since {self._path} could not be written")

    def _write_until_closed(self) -> None:
        self._write()  # so that a fault shows at the start
        is_last = False
        while not is_last:
            is_last = self._closed.wait(WRITE_SECONDS)
            with self._lock:
                new, self._new = self._new, {}
            for key, counts in new.items():
                _add(self._unsaved, key, counts)
            if self._unsaved:
                self._write()

    def _write(self) -> None:
        fault = ""
        try:
            store.add(self._path, self._unsaved, time())
            self._unsaved = {}
        except PdctlError as error:
            fault = f"{error.message}. {error.fix}"
        except OSError as error:
            fault = f"can't make the usage file {self._path}: {error.strerror}."
        self._totals["failed_usage_writes"] += bool(fault)
        if fault != self._fault:
            self._fault = fault
            self._log.write(f"warning: usage waits in memory: {fault}" if fault else "usage is saved again")


def _add(sums: _Sums, key: tuple[int, str, str], counts: Sequence[int]) -> None:
    earlier = sums.get(key)
    sums[key] = tuple(map(add, earlier, counts)) if earlier else counts
