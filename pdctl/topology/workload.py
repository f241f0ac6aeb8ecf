"""The traffic to expect: the presets, which `pdctl bench` sends too, and the topology's `workload`."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated, NamedTuple

from pydantic import Field, WithJsonSchema, field_validator, model_validator

from pdctl.topology.section import Section, SettingError
from pdctl.topology.spelling import same, shown, suggest

MAX_TOKENS = 2**21
_BY_LENGTHS = "give both lengths, as in `workload: {prompt_tokens: 800, answer_tokens: 128}`."
# A conversation leaves room in the context for what only the server can count.
TEMPLATE_TOKENS = 16  # around each turn's message and answer
ANSWER_GROWTH = 1.25  # an answer's text may be cut into more tokens than it was generated as


class Lengths(NamedTuple):
    """A mean request, in tokens."""

    prompt: int
    answer: int
    cached: int = 0  # the part of the prompt that a prefix cache holds

    @property
    def uncached(self) -> int:
        return self.prompt - self.cached

    @property
    def context(self) -> int:
        """Halfway through the answer."""
        return self.prompt + self.answer // 2

    def __str__(self) -> str:
        cached = f" ({self.cached:,} cached)" if self.cached else ""
        return f"prompts of {self.prompt:,} tokens{cached} and answers of {self.answer:,}"


@dataclass(frozen=True)
class Span:
    """Lengths from `low` to `high`, both included."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"

    @property
    def mean(self) -> float:
        return (self.low + self.high) / 2

    def widened(self, ratio: float) -> "Span":
        return Span(max(1, int(self.low * (1 - ratio))), math.ceil(self.high * (1 + ratio)))

    def scaled(self, factor: float) -> "Span":
        return Span(max(1, int(self.low * factor)), max(1, int(self.high * factor)))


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
    def mean(self) -> Lengths:
        """Over all turns. The shared prefix and a conversation's history count as cached."""
        new, answer, history = self.input.mean, self.output.mean, 0.0
        if talk := self.conversation:
            later = talk.short.mean + (talk.long.mean - talk.short.mean) / talk.long_every
            turns = [turn for count in range(talk.turns.low, talk.turns.high + 1) for turn in range(count)]
            history = fmean(turn and new + (turn - 1) * later + turn * answer for turn in turns)
            new = fmean(later if turn else new for turn in turns)
        cached = self.prefix_len + round(history)
        return Lengths(cached + round(new), round(answer), cached)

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
    "summary": PresetLengths(Span(400, 1200), Span(96, 160)),  # about MLPerf's news articles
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


class WorkloadSpec(Section):
    shorthand = "preset"

    preset: Annotated[str, WithJsonSchema({"enum": list(PRESETS)})] | None = None
    """One of `pdctl bench`'s workloads. `workload: rag` is short for this key alone."""
    prompt_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)] | None = None
    """The mean length of a prompt. Unset: the preset's."""
    answer_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)] | None = None
    """The mean length of an answer, with any reasoning. Unset: the preset's."""
    cached_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    """How many of `prompt_tokens` repeat an earlier request, such as a system prompt or a chat's history."""

    @field_validator("preset")
    @classmethod
    def _known(cls, preset: str) -> str:
        if name := same(preset, PRESETS):
            return name
        raise SettingError(f"{shown(preset)} is no preset", f"{suggest(preset, PRESETS)} Or {_BY_LENGTHS}")

    @model_validator(mode="after")
    def _is_complete(self) -> "WorkloadSpec":
        missing = [key for key in ("prompt_tokens", "answer_tokens") if getattr(self, key) is None]
        if missing and not self.preset:
            problem = "it is empty" if len(missing) == 2 else f"`{missing[0]}` is missing"
            raise SettingError(problem, f"Name a preset, as in `workload: chat`, or {_BY_LENGTHS}")
        if self.lengths.uncached < 1:
            raise SettingError(
                f"it leaves nothing of a prompt of {self.lengths.prompt:,} tokens",
                "Count the cached tokens in `prompt_tokens` too.",
                "cached_tokens",
            )
        return self

    @property
    def lengths(self) -> Lengths:
        preset = PRESETS[self.preset or "chat"].mean
        # A preset's cached part belongs to its own prompts.
        cached = 0 if self.prompt_tokens else preset.cached
        return Lengths(
            self.prompt_tokens or preset.prompt,
            self.answer_tokens or preset.answer,
            cached if self.cached_tokens is None else self.cached_tokens,
        )
