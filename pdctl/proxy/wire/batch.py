"""Steps of one kind cost a busy proxy far less together than each amid its request's other work."""

from asyncio import get_running_loop
from collections.abc import Callable
from typing import Any


class Batch:
    """Calls a function with each entry that was added in one turn of the event loop, at its next turn."""

    def __init__(self, step: Callable[..., object]) -> None:
        self.entries: list[tuple[Any, ...]] = []
        self._step = step

    def add(self, *arguments: Any) -> None:
        if not self.entries:
            get_running_loop().call_soon(self.run)
        self.entries.append(arguments)

    def run(self) -> None:
        entries, self.entries = self.entries, []
        for arguments in entries:
            self._step(*arguments)
