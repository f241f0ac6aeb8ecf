"""Prove that an engine answers, that a pair transfers KV, and that the answer is then right."""

import asyncio
import random
import secrets
import time

from pdctl.engine.metrics import EngineMetrics
from pdctl.errors import PdctlError
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.result import Plan
from pdctl.proxy.request.body import prefill_fields
from pdctl.runtime.instance.api import Answer, EngineApi
from pdctl.runtime.instance.engine import EngineProcess
from pdctl.runtime.tasks import together

_SHORT_TOKENS = 150
_PAST_BOUNDARY = 22  # tokens; so few that the answer leans on those just before the boundary too
_ANSWER_TOKENS = 6
_WORDS = ("red", "oak", "sea", "fox", "map", "ice", "sun", "key", "bell", "corn", "milk", "road", "ship")
_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 20}
# A step that the topology makes larger than this is not crossed, since it would delay each start by minutes.
_LONGEST_CPU_STEP, _LONGEST_DEVICE_STEP = 4096, 32768
_MOST_PROMPTS = 8
_METRICS_PATIENCE = 5.0
_ATTEMPTS = 2  # under load, another request's failed load can be taken for the canary's
_UNCLEAR_WEIGHT = 0.25  # of an attempt
VERDICT_SECONDS = 1.0  # for an engine's watch to find that it died, which says more than a failed call


class CanaryError(PdctlError):
    """The engines answer, but the KV transfer between them does not work."""


class NotLoadedError(CanaryError):
    """Decode computed a prompt itself."""


class UnclearError(NotLoadedError):
    """One load failed and another worked, so the failure may be a client's."""


async def prove_alone(engine: EngineApi, plan: Plan) -> None:
    """Sampling has kernels of its own, which may be compiled, or found missing, only at first use."""
    answer = await engine.complete(await _make_prompt(engine, plan, 32), _ANSWER_TOKENS, **_SAMPLING)
    if len(answer.tokens) != _ANSWER_TOKENS:
        raise CanaryError(f"{engine.name} gave {len(answer.tokens)} tokens of {_ANSWER_TOKENS}")


async def prove_pair(
    prefill: EngineProcess, decode: EngineProcess, plan: Plan, *, crosses_step: bool
) -> None:
    """Tries again where clients may have caused the failure."""
    lengths = prompt_lengths(plan, prefill.instance.step_tokens if crosses_step else None)
    attempts: float = _ATTEMPTS
    while True:
        began = time.monotonic()
        try:
            decode.metrics = await transfer_and_compare(prefill.api, decode.api, plan, lengths)
            return
        except PdctlError as error:
            # A canary that queued behind clients until its lease ended says nothing about the pair.
            was_late = time.monotonic() - began > plan.lease_seconds
            if not (was_late and decode.has_requests and isinstance(error, NotLoadedError)):
                attempts -= _UNCLEAR_WEIGHT if isinstance(error, UnclearError) else 1
            if attempts <= 0:
                raise
        await asyncio.sleep(VERDICT_SECONDS)


def prompt_lengths(plan: Plan, step_tokens: int | None) -> list[int]:
    """Two or more prompts, the longest first. The last crosses a block, and the others a step, if given."""
    short = max(_SHORT_TOKENS, plan.block_size + _PAST_BOUNDARY)
    if not step_tokens or step_tokens > (
        _LONGEST_CPU_STEP if plan.platform == "cpu" else _LONGEST_DEVICE_STEP
    ):
        lengths = [short, short]
    elif step_tokens + _PAST_BOUNDARY <= _longest_prompt(plan):
        lengths = [step_tokens + _PAST_BOUNDARY, short]
    else:
        # Only a crowd overflows such a step. The first of it may get a step to itself.
        crowd = min(_MOST_PROMPTS, step_tokens // _longest_prompt(plan) + 2)
        lengths = [*[_longest_prompt(plan)] * crowd, short]
    return [min(length, _longest_prompt(plan)) for length in lengths]


async def transfer_and_compare(
    prefill: EngineApi, decode: EngineApi, plan: Plan, lengths: list[int]
) -> EngineMetrics:
    """Sends the prompts at once. Returns decode's metrics afterwards."""
    prompts = [await _make_prompt(prefill, plan, length) for length in lengths]
    before = await decode.metrics()
    answers = await together(
        _split_and_unsplit(prefill, decode, plan, prompt, is_recomputed=prompt is prompts[-1])
        for prompt in prompts
    )
    # A step's counters may be recorded a little after its tokens were sent.
    for _ in range(round(_METRICS_PATIENCE / 0.25)):
        after = await decode.metrics()
        loads, has_failed = (
            _loads(before, after, plan, len(prompts)),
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
        if difference := disagreement(split, unsplit, plan.dtype):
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


async def measure_min_split_tokens(decode: EngineApi, plan: Plan) -> int:
    """The prompt length that decode computes in the time of one token gap."""
    prompt = await _make_prompt(decode, plan, 133)
    steps = min(8, plan.max_model_len - 3)
    base = min([(await decode.complete(prompt[:2], 1)).seconds for _ in range(2)])
    gap = ((await decode.complete(prompt[:2], 1 + steps)).seconds - base) / steps
    token = ((await decode.complete(prompt, 1)).seconds - base) / max(1, len(prompt) - 2)
    # Where the prompt's cost is lost in the noise, as on a GPU, at least that prompt is cheap.
    return max(2, min(len(prompt) * 4, round(gap / token))) if token > 0 and gap > 0 else len(prompt)


async def _split_and_unsplit(
    prefill: EngineApi, decode: EngineApi, plan: Plan, prompt: list[int], *, is_recomputed: bool
) -> list[Answer]:
    """Prefill gives the unsplit answer, which keeps a long step off decode and shows weights that differ.

    It may take that from the blocks that it sent, which halves the cost. One prompt is computed afresh.
    """
    salt, protocol = secrets.token_hex(16), CONNECTORS[plan.transfer.connector].proxy_protocol
    handle = (await prefill.complete(prompt, 1, cache_salt=salt, **prefill_fields(protocol))).handle
    if not handle:
        raise CanaryError(f"{prefill.name} returned no KV handle, so nothing can be transferred")
    split = decode.complete(prompt, _ANSWER_TOKENS, kv_transfer_params=handle)
    unsplit = prefill.complete(prompt, _ANSWER_TOKENS, **({} if is_recomputed else {"cache_salt": salt}))
    return await together([split, unsplit])


async def _make_prompt(engine: EngineApi, plan: Plan, length: int) -> list[int]:
    """Random words, then their start again: the answer must come from the KV, and no old KV will do."""
    length = min(length, _longest_prompt(plan))
    tokens = await engine.tokenize(" ".join(random.choices(_WORDS, k=length)))
    repeated = min(_ANSWER_TOKENS, length // 2)
    return tokens[: length - repeated] + tokens[1 : 1 + repeated]


def _longest_prompt(plan: Plan) -> int:
    return max(2, plan.max_model_len - _ANSWER_TOKENS - 1)


def _loads(before: EngineMetrics, after: EngineMetrics, plan: Plan, sent: int) -> int:
    """How many prompts' KV arrived. Some connectors show only whether any did."""
    if not CONNECTORS[plan.transfer.connector].counts_transfers:
        return sent if after.external_tokens > before.external_tokens else 0
    ranks = min(each.tensor_parallel for each in plan.instances if each.role == "decode")
    return (
        int(after.transfers - before.transfers) // ranks
        if after.transfer_bytes > before.transfer_bytes
        else 0
    )
