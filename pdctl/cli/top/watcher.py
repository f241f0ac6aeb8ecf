"""All that one frame shows: from the supervisor, the proxies and the kernel. It asks no engine anything."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from pdctl.cli.top.cores import CoreSampler, CoreUse, read_cores
from pdctl.cli.top.traffic import Traffic, TrafficReader
from pdctl.errors import PdctlError
from pdctl.runtime import client
from pdctl.runtime.status import InstanceStatus, Status
from pdctl.runtime.store.state_file import Record

RATE_SECONDS = 10


class Rates(NamedTuple):
    """A second."""

    prompt_tokens: float = 0
    answer_tokens: float = 0
    kv_bytes: float = 0


@dataclass(frozen=True)
class Snapshot:
    status: Status
    cores: list[CoreUse]
    rates: dict[str, Rates]  # by engine
    traffic: Traffic
    now: float  # on the monotonic clock


class RateMeter:
    """For one start of one engine."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, float, tuple[int, ...]]] = deque()

    def take(self, engine: InstanceStatus, now: float) -> Rates:
        readings, counts = self._readings, (engine.computed_tokens, engine.answer_tokens, engine.loaded_bytes)
        # The supervisor seldom reads an idle engine, whose counts still hold.
        readings.append((now, engine.counted_at if engine.running or engine.waiting else now, counts))
        while len(readings) > 2 and readings[1][0] <= now - RATE_SECONDS:
            readings.popleft()
        seconds = max(readings[-1][1] - readings[0][1], 1)
        return Rates(*(max(new - old, 0) / seconds for new, old in zip(counts, readings[0][2], strict=True)))


class Watcher:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._cores, self._traffic = CoreSampler(read_cores()), TrafficReader()
        self._meters: dict[tuple[str, int | None], RateMeter] = {}

    def look(self) -> Snapshot:
        """Loads and rates are since earlier calls, so the first has none."""
        if not (self.record.is_running and self.record.control_socket.exists()):
            with suppress(PdctlError):  # it follows the name, from one `up` to the next
                self.record = client.find(self.record.name)
        status, now = client.status_of(self.record), time.monotonic()
        meters = self._meters = {
            (each.name, each.pid): self._meters.get((each.name, each.pid)) or RateMeter()
            for each in status.instances
        }
        return Snapshot(
            status,
            self._cores.sample({each.pid: each.name for each in status.instances if each.pid}),
            {each.name: meters[each.name, each.pid].take(each, time.time()) for each in status.instances},
            self._traffic.read(self.record.scratch if self.record.is_running else None, now),
            now,
        )

    def look_for(self, seconds: float) -> Snapshot:
        self.look()
        time.sleep(seconds)
        return self.look()
