"""The measurements of conversations. Their prompts are text, as a chat client's are."""

import asyncio
import random
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TypeVar

import numpy as np

from pdctl.bench.loadgen.client import StreamClient
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.loadgen.server import WORDS, BenchServer, BodyMaker
from pdctl.bench.metrics.prompt_tokens import read_engines, tokens_since
from pdctl.bench.result import TokenSources
from pdctl.proxy.wire.timeouts import within

FEW_WORDS = 6
SETTLING_TOKENS = 4  # of the stream, before the long prompt is sent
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


def words(count: int) -> str:
    return " ".join(random.choices(WORDS.tolist(), k=count))


class _Client:
    """Sends a request at a moment that depends on others, which a schedule for the generator can't."""

    def __init__(self, server: BenchServer) -> None:
        self._client, self._bodies = StreamClient(server, PATIENCE_SECONDS), BodyMaker(server)

    def start(self, transcript: Sequence[str], tokens: int) -> tuple[RequestOutcome, "asyncio.Task[None]"]:
        outcome = RequestOutcome(BenchRequest(0, tokens), answer=[])
        body = self._bodies.turn_body(outcome.request, transcript)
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
        sys.exit(f"a request failed: {outcome.error}")
    return outcome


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
    before = read_engines(server)
    converse(server, messages, answer_tokens)
    return tokens_since(before, server)


def behind_long_prompt(
    server: BenchServer, transcript: Sequence[str], sizes: Sizes, delay: float
) -> Behind | None:
    """Sends `transcript` `delay` seconds after a long prompt. None if that had its first token by then."""

    async def scene(client: _Client) -> tuple[RequestOutcome, RequestOutcome, list[float]]:
        stream, streaming = client.start([words(16)], sizes.stream)

        async def next_token() -> None:
            now = perf_counter()
            while not streaming.done() and not (stream.chunks and stream.chunks[-1] > now):
                await asyncio.sleep(0.01)

        for _ in range(SETTLING_TOKENS):
            await next_token()
        long, computing = client.start([words(sizes.long_prompt)], 2)
        await asyncio.sleep(delay)
        short = await client.ask(transcript)
        await computing
        await next_token()  # so that a stall at the very end is a whole gap
        if not streaming.cancel():
            sys.exit(f"the stream ended before the long prompt: {stream.error or 'it is too short'}")
        return long, short, list(stream.chunks)

    long, short, chunks = _play(server, scene)
    if _answered(short).sent > _answered(long).chunks[0]:
        return None
    gaps = np.diff(chunks)[np.array(chunks[1:]) > long.sent]
    return Behind(short.ttft, float(gaps.max()), float(np.median(gaps)))
