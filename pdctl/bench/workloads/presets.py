"""Workloads of random tokens."""

import math
import random
import re
from dataclasses import dataclass, replace

import numpy as np

from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.workloads.cells import MAX_TOKENS
from pdctl.bench.workloads.workload import Workload
from pdctl.errors import BadInputError

POOL = 2000  # so many lengths are drawn; a longer run repeats them, with other tokens
STREAM_PROMPT = 32
MIN_STREAM_TOKENS = 64
LONG_PROMPT_SPACING = 1.5  # in times that prefill takes for one, so that no backlog builds
STREAMS, LONG_PROMPTS = "streams", "long prompts"  # the groups of the disturbed preset
FIRST_TURNS, LATER_TURNS = "first turns", "later turns"  # the groups of conversations
MAX_TURNS = 200
# A conversation leaves room in the context for what only the server can count.
TEMPLATE_TOKENS = 16  # around each turn's message and answer
ANSWER_GROWTH = 1.25  # an answer's text may be cut into more tokens than it was generated as


@dataclass(frozen=True)
class Span:
    """Lengths from `low` to `high`, both included."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"

    def widened(self, ratio: float) -> "Span":
        return Span(max(1, int(self.low * (1 - ratio))), int(np.ceil(self.high * (1 + ratio))))

    def scaled(self, factor: float) -> "Span":
        return Span(max(1, int(self.low * factor)), max(1, int(self.high * factor)))


def parse_span(
    text: str, most: int = MAX_TOKENS, unit: str = "tokens", like: str = "512, or 256-1024"
) -> Span:
    if match := re.fullmatch(r"(\d{1,9})(?:\s*(?:-|:|\.\.)\s*(\d{1,9}))?", text.strip()):
        span = Span(int(match[1]), int(match[2] or match[1]))
        if 1 <= span.low <= span.high <= most:
            return span
    raise BadInputError(f"{text!r} is not a length from 1 to {most:,} {unit}", f"write {like}")


@dataclass(frozen=True)
class Conversation:
    """How a preset goes on after its first answer."""

    turns: Span  # the first one included
    short: Span  # the new tokens of a later turn
    long: Span
    long_every: int  # one later turn in so many is long
    think_time: float  # the mean, in seconds; each is from a half to one and a half of it

    def __str__(self) -> str:
        sizes = self.long if self.long_every == 1 else f"{self.short} or {self.long}"
        return f"{self.turns} turns, each adding {sizes} after about {self.think_time:g} s"


@dataclass(frozen=True)
class PresetLengths:
    input: Span  # after the shared prefix
    output: Span
    prefix_len: int = 0
    prefixes: int = 1
    conversation: Conversation | None = None

    @property
    def longest(self) -> int:
        """The most context that a request can need."""
        tokens = self.prefix_len + self.input.high + self.output.high
        if talk := self.conversation:
            later = talk.turns.high - 1
            long = math.ceil(later / talk.long_every)
            tokens += long * talk.long.high + (later - long) * talk.short.high
            tokens += math.ceil(later * ANSWER_GROWTH * self.output.high)
        return tokens + self._template_tokens

    @property
    def _template_tokens(self) -> int:
        return TEMPLATE_TOKENS * self.conversation.turns.high if self.conversation else 0

    def scaled(self, factor: float) -> "PresetLengths":
        talk = self.conversation
        return replace(
            self,
            input=self.input.scaled(factor),
            output=self.output.scaled(factor),
            prefix_len=int(self.prefix_len * factor),
            conversation=talk
            and replace(talk, short=talk.short.scaled(factor), long=talk.long.scaled(factor)),
        )

    def fitted(self, limit: int | None) -> "PresetLengths":
        if not limit or self.longest <= limit:
            return self
        return self.scaled(max(0, limit - self._template_tokens) / (self.longest - self._template_tokens))


PRESETS = {
    "chat": PresetLengths(Span(128, 768), Span(32, 128)),
    "rag": PresetLengths(Span(2000, 6000), Span(32, 128)),
    "shared-prefix": PresetLengths(Span(64, 256), Span(32, 128), prefix_len=1536, prefixes=4),
    "disturbed": PresetLengths(Span(2500, 2500), Span(1, 1)),  # of its long prompts
    "random": PresetLengths(Span(1024, 1024), Span(128, 128)),  # vLLM's defaults
    "multi-turn": PresetLengths(
        Span(128, 768),
        Span(32, 128),
        conversation=Conversation(Span(3, 7), Span(8, 48), Span(256, 768), long_every=3, think_time=3),
    ),
    # All agents share their instructions, and every later turn is a tool's result.
    "agent": PresetLengths(
        Span(64, 256),
        Span(32, 96),
        prefix_len=1024,
        conversation=Conversation(Span(4, 8), Span(400, 1600), Span(400, 1600), long_every=1, think_time=0.5),
    ),
}


def _continued(first: BenchRequest, talk: Conversation, output: Span, chance: random.Random) -> BenchRequest:
    turns, phase = [first], chance.randrange(talk.long_every)
    for number in range(chance.randint(talk.turns.low, talk.turns.high) - 1):
        new = talk.long if number % talk.long_every == phase else talk.short
        history = turns[-1].input_len + turns[-1].output_len
        turns.append(
            BenchRequest(
                history + chance.randint(new.low, new.high),
                chance.randint(output.low, output.high),
                group=LATER_TURNS,
                history_len=history,
                think_time=talk.think_time * chance.uniform(0.5, 1.5),
            )
        )
    return replace(first, group=FIRST_TURNS, later_turns=tuple(turns[1:]))


def random_workload(name: str, shape: PresetLengths, seed: int) -> Workload:
    draw = np.random.default_rng([seed, 1])
    inputs = draw.integers(shape.input.low, shape.input.high + 1, POOL).tolist()
    outputs = draw.integers(shape.output.low, shape.output.high + 1, POOL).tolist()
    blocks = draw.integers(shape.prefixes, size=POOL).tolist()
    shared = shape.prefix_len
    requests = tuple(
        BenchRequest(shared + input_len, output_len, prefix=((block, shared),) if shared else ())
        for input_len, output_len, block in zip(inputs, outputs, blocks, strict=True)
    )
    prefix = f"{shared} shared + " if shared else ""
    name = f"{name}: {prefix}{shape.input} in, {shape.output} out"
    if talk := shape.conversation:
        chance = random.Random(seed)
        requests = tuple(_continued(request, talk, shape.output, chance) for request in requests)
        name += f", {talk}"
    return Workload(name, requests)


def disturbed_workload(
    long_prompts: Workload, costs: Costs, streams: int, count: int, max_model_len: int | None
) -> Workload:
    """Rounds in which `streams` streams start, and last while `count` long prompts arrive one by one."""
    prefill = costs.prefill(long_prompts.typical)
    step = costs.step_with(streams)
    lead = streams * costs.prefill_per_token * STREAM_PROMPT + 16 * step
    spacing = LONG_PROMPT_SPACING * prefill
    tokens = max(MIN_STREAM_TOKENS, round((lead + count * spacing - (spacing - prefill)) / step))
    tokens = min(tokens, (max_model_len or MAX_TOKENS) - STREAM_PROMPT)
    period = max(lead + count * spacing, 1.25 * tokens * step)

    requests = []
    for number in range(max(1, POOL // (streams + count))):
        requests += [BenchRequest(STREAM_PROMPT, tokens, number * period, group=STREAMS)] * streams
        for index in range(count):
            prompt = long_prompts.requests[(number * count + index) % POOL]
            requests.append(replace(prompt, at=number * period + lead + index * spacing, group=LONG_PROMPTS))
    name = f"{long_prompts.name}, {count} at a time beside {streams} streams of {tokens} tokens"
    return Workload(name, tuple(requests), "script", round_size=streams + count)
