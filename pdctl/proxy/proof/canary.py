"""Prove that an engine answers, that a pair transfers KV, and that the answer is then right."""

import asyncio
import math
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from pdctl.engine.metrics import EngineMetrics
from pdctl.errors import PdctlError
from pdctl.proxy.proof.api import Answer, EngineApi
from pdctl.proxy.request.body import prefill_fields
from pdctl.tasks import together

_SHORT_TOKENS = 150
_PAST_BOUNDARY = 22  # tokens; so few that the answer leans on those just before the boundary too
_ANSWER_TOKENS = 6
_WORDS = ("red", "oak", "sea", "fox", "map", "ice", "sun", "key", "bell", "corn", "milk", "road", "ship")
_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 20}
_MOST_PROMPTS = 8
_METRICS_PATIENCE = 5.0
_ATTEMPTS = 2  # under load, another request's failed load can be taken for the canary's
_UNCLEAR_WEIGHT = 0.25  # of an attempt
VERDICT_SECONDS = 1.0  # for an engine's watch to find that it died, which says more than a failed call


@dataclass(frozen=True)
class CanaryFacts:
    """What the canary has to know of the engines."""

    max_model_len: int
    block_size: int
    dtype: str
    protocol: str  # the proxy's `connector` setting
    counts_transfers: bool  # the connector's metrics have bytes and failed loads
    decode_ranks: int  # each of them counts a load
    lease_seconds: float


class CanaryError(PdctlError):
    """The engines answer, but the KV transfer between them does not work."""


class NotLoadedError(CanaryError):
    """Decode computed a prompt itself."""


class UnclearError(NotLoadedError):
    """One load failed and another worked, so the failure may be a client's."""


async def prove_alone(engine: EngineApi, facts: CanaryFacts) -> None:
    """Sampling has kernels of its own, which may be compiled, or found missing, only at first use."""
    if engine.is_pooling:
        await _prove_pooling(engine)
        return
    answer = await engine.complete(await _make_prompt(engine, facts, 32), _ANSWER_TOKENS, **_SAMPLING)
    if len(answer.tokens) != _ANSWER_TOKENS:
        raise CanaryError(f"{engine.name} gave {len(answer.tokens)} tokens of {_ANSWER_TOKENS}")


async def _prove_pooling(engine: EngineApi) -> None:
    texts = [" ".join(random.choices(_WORDS, k=length)) for length in (2, 8)]
    outputs = await engine.encode(texts)
    if len(outputs) != len(texts) or not all(outputs):
        raise CanaryError(f"{engine.name} gave {sum(map(bool, outputs))} results for {len(texts)} texts")
    if not all(math.isfinite(number) for output in outputs for number in output):
        raise CanaryError(
            f"{engine.name}'s results are not finite numbers", "Try `dtype: float32` under engine.args."
        )


async def prove_pair(
    prefill: EngineApi,
    decode: EngineApi,
    facts: CanaryFacts,
    step_tokens: int | None,
    has_clients: Callable[[], bool],
) -> EngineMetrics:
    """Returns decode's metrics. It tries again where decode's clients may have caused a failure."""
    lengths = prompt_lengths(facts, step_tokens)
    attempts: float = _ATTEMPTS
    while True:
        began = time.monotonic()
        try:
            return await transfer_and_compare(prefill, decode, facts, lengths)
        except PdctlError as error:
            # A canary that queued behind clients until its lease ended says nothing about the pair.
            was_late = time.monotonic() - began > facts.lease_seconds
            if not (was_late and has_clients() and isinstance(error, NotLoadedError)):
                attempts -= _UNCLEAR_WEIGHT if isinstance(error, UnclearError) else 1
            if attempts <= 0:
                raise
        await asyncio.sleep(VERDICT_SECONDS)


def prompt_lengths(facts: CanaryFacts, step_tokens: int | None) -> list[int]:
    """Two or more prompts, the longest first. The last crosses a block, and the others a step, if given."""
    short = max(_SHORT_TOKENS, facts.block_size + _PAST_BOUNDARY)
    if not step_tokens:
        lengths = [short, short]
    elif step_tokens + _PAST_BOUNDARY <= _longest_prompt(facts):
        lengths = [step_tokens + _PAST_BOUNDARY, short]
    else:
        # Only a crowd overflows such a step. The first of it may get a step to itself.
        crowd = min(_MOST_PROMPTS, step_tokens // _longest_prompt(facts) + 2)
        lengths = [*[_longest_prompt(facts)] * crowd, short]
    return [min(length, _longest_prompt(facts)) for length in lengths]


async def transfer_and_compare(
    prefill: EngineApi, decode: EngineApi, facts: CanaryFacts, lengths: list[int]
) -> EngineMetrics:
    """Sends the prompts at once. Returns decode's metrics afterwards."""
    prompts = [await _make_prompt(prefill, facts, length) for length in lengths]
    before = await decode.metrics()
    answers = await together(
        _split_and_unsplit(prefill, decode, facts, prompt, is_recomputed=prompt is prompts[-1])
        for prompt in prompts
    )
    # A step's counters may be recorded a little after its tokens were sent.
    for _ in range(round(_METRICS_PATIENCE / 0.25)):
        after = await decode.metrics()
        loads, has_failed = (
            _loads(before, after, facts, len(prompts)),
            after.failed_loads > before.failed_loads,
        )
        if loads >= len(prompts) or has_failed:
            break
        await asyncio.sleep(0.25)

    route = f"from {prefill.name} to {decode.name}"
    if has_failed:
        error = UnclearError if loads else NotLoadedError
        raise error(f"the KV load {route} failed, and the prompt was computed again")
    if loads < len(prompts):
        which = f"{len(prompts) - loads} of {len(prompts)} prompts" if loads else "the prompt"
        raise NotLoadedError(f"no KV moved {route}: decode computed {which} again")
    for prompt, (split, unsplit) in zip(prompts, answers, strict=True):
        if difference := disagreement(split, unsplit, facts.dtype):
            raise CanaryError(
                f"the KV that moved {route} gave a wrong answer to {len(prompt)} tokens: {difference}"
            )
    return after


def disagreement(split: Answer, unsplit: Answer, dtype: str) -> str | None:
    """Why two greedy answers differ by more than rounding can explain, if they do."""
    tolerance = 0.05 if dtype == "float32" else 0.5
    if len(split.tokens) != len(unsplit.tokens):
        return f"it has {len(split.tokens)} tokens, not {len(unsplit.tokens)}"
    for position, (ours, theirs) in enumerate(zip(split.tokens, unsplit.tokens, strict=True)):
        got, wanted = split.top_logprobs[position], unsplit.top_logprobs[position]
        for token in {ours, theirs}:
            if token not in got or token not in wanted or not abs(got[token] - wanted[token]) <= tolerance:
                return f"token {position + 1} has logprob {got.get(token)}, not {wanted.get(token)}"
        if ours != theirs:  # a near-tie, after which the answers can't be compared
            break
    return None


async def measure_min_split_tokens(decode: EngineApi, facts: CanaryFacts) -> int:
    """The prompt length that decode computes in the time of one token gap."""
    prompt = await _make_prompt(decode, facts, 133)
    steps = min(8, facts.max_model_len - 3)
    base = min([(await decode.complete(prompt[:2], 1)).seconds for _ in range(2)])
    gap = ((await decode.complete(prompt[:2], 1 + steps)).seconds - base) / steps
    token = ((await decode.complete(prompt, 1)).seconds - base) / max(1, len(prompt) - 2)
    # Where the prompt's cost is lost in the noise, as on a GPU, at least that prompt is cheap.
    return max(2, min(len(prompt) * 4, round(gap / token))) if token > 0 and gap > 0 else len(prompt)


async def _split_and_unsplit(
    prefill: EngineApi, decode: EngineApi, facts: CanaryFacts, prompt: list[int], *, is_recomputed: bool
) -> list[Answer]:
    """Prefill gives the unsplit answer, which keeps a long step off decode and shows weights that differ.

    It may take that from the blocks that it sent, which halves the cost. One prompt is computed afresh.
    """
    salt = secrets.token_hex(16)
    handle = (await prefill.complete(prompt, 1, cache_salt=salt, **prefill_fields(facts.protocol))).handle
    if not handle:
        raise CanaryError(f"{prefill.name} returned no KV handle, so nothing can be transferred")
    split = decode.complete(prompt, _ANSWER_TOKENS, kv_transfer_params=handle)
    unsplit = prefill.complete(prompt, _ANSWER_TOKENS, **({} if is_recomputed else {"cache_salt": salt}))
    return await together([split, unsplit])


async def _make_prompt(engine: EngineApi, facts: CanaryFacts, length: int) -> list[int]:
    """Random words, then their start again: the answer must come from the KV, and no old KV will do."""
    length = min(length, _longest_prompt(facts))
    tokens = await engine.tokenize(" ".join(random.choices(_WORDS, k=length)))
    repeated = min(_ANSWER_TOKENS, length // 2)
    return tokens[: length - repeated] + tokens[1 : 1 + repeated]


def _longest_prompt(facts: CanaryFacts) -> int:
    return max(2, facts.max_model_len - _ANSWER_TOKENS - 1)


def _loads(before: EngineMetrics, after: EngineMetrics, facts: CanaryFacts, sent: int) -> int:
    """How many prompts' KV arrived. Some connectors show only whether any did."""
    if not facts.counts_transfers:
        return sent if after.external_tokens > before.external_tokens else 0
    has_moved = after.transfer_bytes > before.transfer_bytes
    return int(after.transfers - before.transfers) // facts.decode_ranks if has_moved else 0
