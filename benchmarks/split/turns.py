"""The measurements in which a request waits for others. Turns are text, as a chat client's are."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from pdctl.bench.loadgen.client import StreamClient
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.loadgen.server import WORDS, BenchServer, BodyMaker
from pdctl.bench.metrics.counters import counted_since, read_counters
from pdctl.bench.result import TokenSources
from pdctl.errors import PdctlError
from pdctl.proxy.wire.timeouts import within

FEW_WORDS = 6
SETTLING_TOKENS = 4  # of the stream, before the long prompt is sent
CALM_TOKENS = 5  # of each stream, before a long prompt and after it
PATIENCE_SECONDS = 900
T = TypeVar("T")


@dataclass(frozen=True)
class Sizes:
    """In tokens."""

    long_prompt: int = 3000
    conversation: int = 1150
    new_prompt: int = 200
    chat: tuple[int, ...] = (500, 12, 350, 8, 20, 300)  # each turn's message
    answer: int = 48
    stream: int = 2000  # it is cut when the long prompt has ended

    def scaled(self, factor: float) -> "Sizes":
        def scale(tokens: int) -> int:
            return max(1, round(tokens * factor))

        lengths = {name: scale(getattr(self, name)) for name in ("long_prompt", "conversation", "new_prompt")}
        return replace(self, **lengths, chat=tuple(map(scale, self.chat)), answer=scale(self.answer))


FULL_SIZE = Sizes()


@dataclass(frozen=True)
class Behind:
    """In seconds. The gaps are those of a stream, from the long prompt's sending until both have answers."""

    first_token: float
    longest_gap: float
    median_gap: float


@dataclass(frozen=True)
class Disturbance:
    """A long prompt beside streams, in seconds since it was sent."""

    first_token: float
    gaps: list[tuple[float, float]]  # when each began and ended

    @property
    def longest_gap(self) -> float:
        """Those after the first token count too: taking the prompt over may cause one."""
        return max(end - start for start, end in self.gaps if end > 0)

    @property
    def p95_gap(self) -> float:
        """Of those while the prompt waited."""
        waited = [end - start for start, end in self.gaps if end > 0 and start < self.first_token]
        return float(np.percentile(waited, 95))


def words(count: int) -> str:
    return " ".join(random.choices(WORDS.tolist(), k=count))


class _Client:
    """Sends a request at a moment that depends on others, which a schedule for the generator can't."""

    def __init__(self, server: BenchServer) -> None:
        self._client, self._bodies = StreamClient(server, PATIENCE_SECONDS), BodyMaker(server)

    def start(self, transcript: Sequence[str], tokens: int) -> tuple[RequestOutcome, "asyncio.Task[None]"]:
        return self.send(BenchRequest(0, tokens), transcript)

    def send(
        self, request: BenchRequest, transcript: Sequence[str] = ()
    ) -> tuple[RequestOutcome, "asyncio.Task[None]"]:
        outcome = RequestOutcome(request, answer=[])
        body = self._bodies.turn_body(request, transcript) if transcript else self._bodies.body(request)
        return outcome, asyncio.create_task(self._client.send(body, outcome))

    async def ask(self, transcript: Sequence[str], tokens: int = 2) -> RequestOutcome:
        outcome, task = self.start(transcript, tokens)
        await task
        return outcome

    async def run(self, scene: Awaitable[T]) -> T:
        try:
            return await within(PATIENCE_SECONDS, scene)
        finally:
            self._client.pool.abort("the measurement is over")


def _play(server: BenchServer, scene: Callable[[_Client], Awaitable[T]]) -> T:
    async def run() -> T:
        client = _Client(server)
        return await client.run(scene(client))

    return asyncio.run(run())


def _answered(outcome: RequestOutcome) -> RequestOutcome:
    if outcome.error:
        raise PdctlError(f"a request failed: {outcome.error}")
    return outcome


async def _more_tokens(stream: RequestOutcome, streaming: "asyncio.Task[None]", count: int) -> None:
    wanted = len(stream.chunks) + count
    while len(stream.chunks) < wanted:
        if streaming.done():
            raise PdctlError(f"the stream ended before the long prompt: {stream.error or 'it is too short'}")
        await asyncio.sleep(0.02)


def first_token(server: BenchServer, transcript: Sequence[str]) -> float:
    return _answered(_play(server, lambda client: client.ask(transcript))).ttft


def converse(server: BenchServer, messages: Sequence[str], answer_tokens: int) -> list[str]:
    """The messages, each followed by the server's answer."""
    transcript: list[str] = []
    for message in messages:
        transcript.append(message)
        outcome = _answered(_play(server, lambda client: client.ask(transcript, answer_tokens)))
        transcript.append("".join(outcome.answer or ()))
    return transcript


def chat_tokens(server: BenchServer, messages: Sequence[str], answer_tokens: int) -> TokenSources | None:
    before = read_counters(server)
    converse(server, messages, answer_tokens)
    counted = counted_since(before, server)
    return counted and counted.prompt_tokens


def behind_long_prompt(
    server: BenchServer, transcript: Sequence[str], sizes: Sizes, delay: float
) -> Behind | None:
    """Sends `transcript` `delay` seconds after a long prompt. None if that had its first token by then."""

    async def scene(client: _Client) -> tuple[RequestOutcome, RequestOutcome, list[float]]:
        stream, streaming = client.start([words(16)], sizes.stream)
        await _more_tokens(stream, streaming, SETTLING_TOKENS)
        long, computing = client.start([words(sizes.long_prompt)], 2)
        await asyncio.sleep(delay)
        short = await client.ask(transcript)
        await computing
        await _more_tokens(stream, streaming, 1)  # so that a stall at the very end is a whole gap
        streaming.cancel()
        return long, short, list(stream.chunks)

    long, short, chunks = _play(server, scene)
    if _answered(short).sent > _answered(long).chunks[0]:
        return None
    gaps = np.diff(chunks)[np.array(chunks[1:]) > long.sent]
    return Behind(short.ttft, float(gaps.max()), float(np.median(gaps)))


def disturb_streams(server: BenchServer, prompt_tokens: int, count: int, stream_tokens: int) -> Disturbance:
    """`count` streams run, and one long prompt arrives. They are cut soon after its answer."""

    async def scene(client: _Client) -> Disturbance:
        streams = [client.send(BenchRequest(16, stream_tokens)) for _ in range(count)]
        await asyncio.gather(*(_more_tokens(*stream, CALM_TOKENS) for stream in streams))
        long, computing = client.send(BenchRequest(prompt_tokens, 2))
        await computing
        await asyncio.gather(*(_more_tokens(*stream, CALM_TOKENS) for stream in streams))
        for _, streaming in streams:
            streaming.cancel()
        times = [[chunk - long.sent for chunk in stream.chunks] for stream, _ in streams]
        return Disturbance(_answered(long).ttft, [gap for each in times for gap in pairwise(each)])

    return _play(server, scene)
