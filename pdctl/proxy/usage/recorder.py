"""Sums requests' usage in memory. A thread adds it to the file, so no request ever waits for a disk."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from time import time

from pdctl.errors import PdctlError
from pdctl.proxy.log import LogWriter
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.usage import store

SWEEP_SECONDS = 0.35
WRITE_SECONDS = 0.15  # a crash loses about the sum of these two
CLOSE_SECONDS = store.LOCK_SECONDS + 1

_Sums = dict[tuple[int, str, str], list[int]]  # as `store.Sums`


class UsageRecorder:
    def __init__(self, file: str, log: LogWriter, totals: dict[str, int]) -> None:
        self._path, self._log, self._totals = Path(file).expanduser(), log, totals
        self._new = _no_sums()
        self._unsaved = _no_sums()  # the thread's, until it has emptied them
        self._day = _today()
        self._fault = ""
        self._swept_at = 0.0
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="usage", daemon=True)
        self._writer.start()

    def note(self, record: RequestRecord, *, has_failed: bool = False) -> None:
        """Adds what has changed since the last call for this request."""
        requests, prompt, cached, answer = record.recorded
        record.recorded = 1, record.prompt_tokens, record.cached_tokens, record.answer_tokens
        sums = self._new[self._day, record.client, record.model]
        sums[0] += 1 - requests
        sums[1] += has_failed
        sums[2] += record.prompt_tokens - prompt
        sums[3] += record.cached_tokens - cached
        sums[4] += record.answer_tokens - answer

    def sweep(self, under_way: Iterable[RequestRecord], now: float) -> None:
        """Gives the thread the sums, with running requests', or a crash would lose all of a long answer."""
        self._day = _today()
        if now - self._swept_at >= SWEEP_SECONDS and not self._unsaved:
            self._swept_at = now
            for record in under_way:
                if record.prompt_tokens or record.answer_tokens:
                    self.note(record)
            self._unsaved, self._new = self._new, _no_sums()

    def close(self) -> None:
        self._closed.set()
        self._writer.join(CLOSE_SECONDS)
        if self._unsaved or self._new:
            self._log.write(f"warning: the latest usage is lost, since {self._path} could not be written")

    def _write_until_closed(self) -> None:
        self._write({})  # so that a fault shows at the start
        while not self._closed.wait(WRITE_SECONDS):
            if sums := self._unsaved:
                self._write(sums)
        for sums in filter(None, (self._unsaved, self._new)):
            self._write(sums)

    def _write(self, sums: _Sums) -> None:
        fault = ""
        try:
            store.add(self._path, sums, time())
            sums.clear()
        except PdctlError as error:
            fault = f"{error.message}. {error.fix}"
        except OSError as error:
            fault = f"can't make the usage file {self._path}: {error.strerror}."
        self._totals["failed_usage_writes"] += bool(fault)
        if fault != self._fault:
            self._fault = fault
            self._log.write(f"warning: usage waits in memory: {fault}" if fault else "usage is saved again")


def _no_sums() -> _Sums:
    return defaultdict(lambda: [0] * len(store.COUNTS))


def _today() -> int:
    return int(time()) // store.DAY * store.DAY
