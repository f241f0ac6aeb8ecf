"""What all requests share."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from pdctl.proxy.log import Log
from pdctl.proxy.metrics import Metrics
from pdctl.proxy.routing.admission import Gate
from pdctl.proxy.routing.router import Router
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.table import Fleet


class Context:
    def __init__(self, settings: Settings, log: Log) -> None:
        self.settings = settings
        self.log = log
        self.fleet = Fleet(settings, log)
        self.router = Router(self.fleet, settings)
        self.gate = Gate(self.fleet, settings)
        self.metrics = Metrics(self.fleet, self.gate)
        self.in_flight = 0  # with those that are queued
        self.is_draining = False
        self.chores: set[asyncio.Task[None]] = set()

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        """Runs work that outlives the request which caused it."""
        task = asyncio.create_task(chore)
        self.chores.add(task)
        task.add_done_callback(self.chores.discard)
