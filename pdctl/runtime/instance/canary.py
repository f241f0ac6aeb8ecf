"""Prove that a pair hands KV over, and that the answer is right."""

import asyncio
import random

from pdctl.engine.metrics import COUNTING_CONNECTORS, EngineMetrics
from pdctl.errors import PdctlError
from pdctl.plan.result import Plan
from pdctl.runtime.instance.api import Answer, EngineApi
from pdctl.runtime.tasks import together

_PROMPT_TOKENS = 150  # more than one block on every platform; each token delays a start
_ANSWER_TOKENS = 6
_WORDS = ("red", "oak", "sea", "fox", "map", "ice", "sun", "key", "bell", "corn", "milk", "road", "ship")
_METRICS_PATIENCE = 5.0
_PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


class CanaryError(PdctlError):
    """The engines answer, but the hand-over between them does not work."""


class UnclearError(CanaryError):
    """One load failed and another worked, so the failure may be a client's."""


async def prove_pair(prefill: EngineApi, decode: EngineApi, plan: Plan) -> None:
    prompt = await make_prompt(prefill, plan)
    handle = (await prefill.complete(prompt, 1, kv_transfer_params=_PREFILL_PARAMS)).handle
    if not handle:
        raise CanaryError(f"{prefill.name} returned no KV handle, so nothing can be handed over")

    async def load() -> tuple[EngineMetrics, Answer, EngineMetrics]:
        # Decode counts every request's loads together, so the readings enclose as little else as they can.
        before = await decode.metrics()
        split = await decode.complete(prompt, _ANSWER_TOKENS, kv_transfer_params=handle)
        return before, split, await _settled_metrics(decode, before, plan)

    loading = asyncio.create_task(load())
    # Asking prefill keeps a long step off decode's streams, and also shows weights that differ.
    reference = asyncio.create_task(prefill.complete(prompt, _ANSWER_TOKENS))
    await together([loading, reference])
    (before, split, after), unsplit = loading.result(), reference.result()

    route = f"from {prefill.name} to {decode.name}"
    if after.failed_loads > before.failed_loads:
        error = UnclearError if _moved(before, after, plan) else CanaryError
        raise error(f"the KV load {route} failed, and the prompt was computed again")
    if not _moved(before, after, plan):
        raise CanaryError(f"no KV moved {route}: the prompt was computed again")
    if difference := disagreement(split, unsplit, plan.dtype):
        raise CanaryError(f"the KV that moved {route} gave a wrong answer: {difference}")


async def prove_alone(engine: EngineApi, plan: Plan) -> None:
    answer = await engine.complete(await make_prompt(engine, plan, 32), _ANSWER_TOKENS)
    if len(answer.tokens) != _ANSWER_TOKENS:
        raise CanaryError(f"{engine.name} gave {len(answer.tokens)} tokens of {_ANSWER_TOKENS}")


async def make_prompt(engine: EngineApi, plan: Plan, length: int = _PROMPT_TOKENS) -> list[int]:
    """Random words, then their start again: the answer must come from the KV, and no old KV will do."""
    tokens = await engine.tokenize(" ".join(random.choices(_WORDS, k=length)))
    tokens = tokens[: max(2, min(length, plan.max_model_len - 2 * _ANSWER_TOKENS - 1))]
    return tokens + tokens[1:_ANSWER_TOKENS]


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
    prompt = await make_prompt(decode, plan, 128)
    steps = min(8, plan.max_model_len - 3)
    base = min([(await decode.complete(prompt[:2], 1)).seconds for _ in range(2)])
    gap = ((await decode.complete(prompt[:2], 1 + steps)).seconds - base) / steps
    token = ((await decode.complete(prompt, 1)).seconds - base) / (len(prompt) - 2)
    # Where the prompt's cost is lost in the noise, as on a GPU, at least that prompt is cheap.
    return max(2, min(len(prompt) * 4, round(gap / token))) if token > 0 and gap > 0 else len(prompt)


def _moved(before: EngineMetrics, after: EngineMetrics, plan: Plan) -> bool:
    if plan.transfer.connector in COUNTING_CONNECTORS:
        return after.transfer_bytes > before.transfer_bytes
    return after.external_tokens > before.external_tokens


async def _settled_metrics(decode: EngineApi, before: EngineMetrics, plan: Plan) -> EngineMetrics:
    """A step's counters may be recorded a little after its tokens were sent."""
    for _ in range(round(_METRICS_PATIENCE / 0.25)):
        after = await decode.metrics()
        if _moved(before, after, plan) or after.failed_loads > before.failed_loads:
            break
        await asyncio.sleep(0.25)
    return after
