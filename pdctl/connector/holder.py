"""Prefill's side of a worker: decide when held blocks may be reused."""

import time
from collections.abc import Iterable
from pathlib import Path

from .lease import Leases
from .messages import Hold


class Holder:
    def __init__(self, folder: Path) -> None:
        self._leases = Leases(folder)
        self._holds: dict[str, Hold] = {}

    def hold(self, holds: Iterable[Hold]) -> None:
        self._holds.update((hold.lease, hold) for hold in holds)

    def release(self) -> set[str]:
        """The requests whose blocks vLLM may free, each exactly once."""
        return {hold.request_id for hold in self.take_ended()}

    def take_ended(self) -> list[Hold]:
        """The holds whose lease is gone. Deletion always comes before reuse."""
        ended = []
        for hold in list(self._holds.values()):
            if time.monotonic() > hold.deadline:
                self._leases.end(hold.lease)
            if not self._leases.exists(hold.lease):
                ended.append(self._holds.pop(hold.lease))
        return ended
