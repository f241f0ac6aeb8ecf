"""Workloads of random tokens."""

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


@dataclass(frozen=True)
class Span:
    """Lengths from `low` to `high`, both included."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"

    def widened(self, ratio: float) -> "Span":
        return Span(max(1, int(self.low * (1 - ratio))), int(np.ceil(self.high * (1 + ratio))))


def parse_span(text: str) -> Span:
    if match := re.fullmatch(r"(\d{1,9})(?:\s*(?:-|:|\.\.)\s*(\d{1,9}))?", text.strip()):
        span = Span(int(match[1]), int(match[2] or match[1]))
        if 1 <= span.low <= span.high <= MAX_TOKENS:
            return span
    raise BadInputError(f"{text!r} is not a length from 1 to {MAX_TOKENS:,} tokens", "write 512, or 256-1024")


@dataclass(frozen=True)
class PresetLengths:
    input: Span  # after the shared prefix
    output: Span
    prefix_len: int = 0
    prefixes: int = 1

    @property
    def longest(self) -> int:
        return self.prefix_len + self.input.high + self.output.high

    def scaled(self, factor: float) -> "PresetLengths":
        def scale(span: Span) -> Span:
            return Span(max(1, int(span.low * factor)), max(1, int(span.high * factor)))

        prefix_len = int(self.prefix_len * factor)
        return replace(self, input=scale(self.input), output=scale(self.output), prefix_len=prefix_len)


PRESETS = {
    "chat": PresetLengths(Span(128, 768), Span(32, 128)),
    "rag": PresetLengths(Span(2000, 6000), Span(32, 128)),
    "shared-prefix": PresetLengths(Span(64, 256), Span(32, 128), prefix_len=1536, prefixes=4),
    "disturbed": PresetLengths(Span(2500, 2500), Span(1, 1)),  # of its long prompts
    "random": PresetLengths(Span(1024, 1024), Span(128, 128)),  # vLLM's defaults
}


def random_workload(name: str, shape: PresetLengths, seed: int) -> Workload:
    random = np.random.default_rng([seed, 1])
    inputs = random.integers(shape.input.low, shape.input.high + 1, POOL).tolist()
    outputs = random.integers(shape.output.low, shape.output.high + 1, POOL).tolist()
    blocks = random.integers(shape.prefixes, size=POOL).tolist()
    shared = shape.prefix_len
    requests = tuple(
        BenchRequest(shared + input_len, output_len, prefix=((block, shared),) if shared else ())
        for input_len, output_len, block in zip(inputs, outputs, blocks, strict=True)
    )
    prefix = f"{shared} shared + " if shared else ""
    return Workload(f"{name}: {prefix}{shape.input} in, {shape.output} out", requests)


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
