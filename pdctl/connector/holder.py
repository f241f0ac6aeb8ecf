"""Prefill's side of a worker: decide when held blocks may be reused."""

import time
from collections.abc import Iterable
from pathlib import Path

from .lease import Leases
from .transfers import Hold


class Holder:
    def __init__(self, folder: Path) -> None:
        self._leases = Leases(folder)
        self._holds: dict[str, Hold] = {}

    def hold(self, holds: Iterable[Hold]) -> None:
        self._holds.update((hold.request_id, hold) for hold in holds)

    def release(self) -> set[str]:
        """The requests whose lease is gone, each exactly once. Deletion always comes before reuse."""
        released = set()
        for hold in list(self._holds.values()):
            if time.monotonic() > hold.deadline:
                self._leases.end(hold.lease)
            if not self._leases.exists(hold.lease):
                released.add(self._holds.pop(hold.request_id).request_id)
        return released
