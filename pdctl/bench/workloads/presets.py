"""Workloads of random tokens."""

import random
import re
from dataclasses import replace

import numpy as np

from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.workloads.workload import Workload
from pdctl.errors import BadInputError
from pdctl.topology.workload import MAX_TOKENS, Conversation, PresetLengths, Span

POOL = 2000  # so many lengths are drawn; a longer run repeats them, with other tokens
STREAM_PROMPT = 32
MIN_STREAM_TOKENS = 64
LONG_PROMPT_SPACING = 1.5  # in times that prefill takes for one, so that no backlog builds
STREAMS, LONG_PROMPTS = "streams", "long prompts"  # the groups of the disturbed preset
FIRST_TURNS, LATER_TURNS = "first turns", "later turns"  # the groups of conversations
MAX_TURNS = 200


def parse_span(
    text: str, most: int = MAX_TOKENS, unit: str = "tokens", like: str = "512, or 256-1024"
) -> Span:
    if match := re.fullmatch(r"(\d{1,9})(?:\s*(?:-|:|\.\.)\s*(\d{1,9}))?", text.strip()):
        span = Span(int(match[1]), int(match[2] or match[1]))
        if 1 <= span.low <= span.high <= most:
            return span
    raise BadInputError(f"{text!r} is not a length from 1 to {most:,} {unit}", f"write {like}")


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
