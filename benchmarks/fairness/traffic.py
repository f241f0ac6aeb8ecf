"""The three measurements. Each takes servers that differ only in their key or their proxy."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter

from pdctl.bench.loadgen.client import StreamClient
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.loadgen.server import BenchServer, BodyMaker
from pdctl.errors import PdctlError

TIMEOUT = 600
WARM_UP = 0.15  # the part of a measurement in which the queue fills


class Sender:
    def __init__(self, server: BenchServer) -> None:
        self.outcomes: list[RequestOutcome] = []
        self._client, self._bodies = StreamClient(server, TIMEOUT), BodyMaker(server)

    async def send(self, request: BenchRequest) -> RequestOutcome:
        self.outcomes.append(outcome := RequestOutcome(request))
        await self._client.send(self._bodies.body(request), outcome)
        if outcome.error:
            raise PdctlError(f"a request failed: {outcome.error}")
        return outcome

    @asynccontextmanager
    async def flooding(self, request: BenchRequest, count: int) -> AsyncIterator[None]:
        """Keeps so many requests under way."""

        async def repeat() -> None:
            while True:
                await self.send(request)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(repeat()) for _ in range(count)]
            yield
            for task in tasks:
                task.cancel()


async def first_tokens(
    light: BenchServer, heavy: BenchServer, own: BenchRequest, other: BenchRequest, flood: int, seconds: float
) -> list[float]:
    """Of the light key's requests, one at a time, beside so many of the heavy key's."""
    sender, pauses = Sender(light), random.Random(0)
    async with Sender(heavy).flooding(other, flood):
        end = perf_counter() + seconds
        while perf_counter() < end:
            await asyncio.sleep(pauses.uniform(0, seconds / 30))  # or it would keep in step with the flood
            await sender.send(own)
    return [outcome.ttft for outcome in sender.outcomes]


async def share_of_first(
    first: BenchServer, second: BenchServer, request: BenchRequest, flood: int, seconds: float
) -> tuple[float, int]:
    """Its part of the requests that were answered while both keys flooded, and their number."""
    senders, began = (Sender(first), Sender(second)), perf_counter()
    async with senders[0].flooding(request, flood), senders[1].flooding(request, flood):
        await asyncio.sleep(seconds)
    since = began + WARM_UP * seconds
    ours, theirs = (sum(bool(o.chunks and o.chunks[0] > since) for o in each.outcomes) for each in senders)
    return ours / max(ours + theirs, 1), ours + theirs


async def requests_per_second(server: BenchServer, request: BenchRequest, count: int) -> float:
    """Of a batch that is sent all at once."""
    sender, began = Sender(server), perf_counter()
    await asyncio.gather(*(sender.send(request) for _ in range(count)))
    return count / (perf_counter() - began)
