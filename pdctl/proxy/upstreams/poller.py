"""A page that is read again and again. Callers who want it at the same time share one reading."""

import asyncio
from collections.abc import Callable, Coroutine
from math import inf
from time import monotonic
from typing import Any


class Poller:
    read_at = -inf  # when the last reading began
    _read: Callable[..., Coroutine[Any, Any, None]]
    _reading: asyncio.Task[None] | None = None

    @property
    def is_being_read(self) -> bool:
        return self._reading is not None and not self._reading.done()

    def refresh(self, *arguments: object) -> asyncio.Task[None]:
        """Starts the subclass's `_read`, unless it is under way."""
        if self._reading is None or self._reading.done():
            self.read_at, self._reading = monotonic(), asyncio.create_task(self._read(*arguments))
        return self._reading

    def stop(self) -> None:
        if self._reading:
            self._reading.cancel()
