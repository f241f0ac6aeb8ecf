"""Prove that an engine answers, that a pair transfers KV, and that the answer is then right."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pdctl.connector.salts import throwaway_salt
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
_METRICS_POLLS = 20  # a step's counters may be recorded a little after its tokens were sent
_POLL_SECONDS = 0.25
_ATTEMPTS = 2  # under load, another request's failed load can be taken for the canary's
_UNCLEAR_WEIGHT = 0.25  # of an attempt
VERDICT_SECONDS = 1.0  # for an engine's watch to find that it died, which says more than a failed call

Route = tuple[EngineApi, EngineApi]  # a data-parallel rank of a prefill, and one of a decode


@dataclass(frozen=True)
class CanaryFacts:
    """What the canary has to know of the engines."""

    max_model_len: int
    block_size: int
    dtype: str
    protocol: str  # the proxy's `connector` setting
    counts_transfers: bool  # the connector's metrics have bytes and failed loads
    decode_ranks: int  # tensor-parallel ones, each of which counts a load
    lease_seconds: float


class CanaryError(PdctlError):
    """The engines answer, but the KV transfer between them does not work."""


class NotLoadedError(CanaryError):
    """Decode computed a prompt itself."""


class UnclearError(NotLoadedError):
    """One load failed and another worked, so the failure may be a client's."""


async def prove_alone(engine: EngineApi, facts: CanaryFacts) -> None:
    ranks = await engine.ranks()
    if engine.is_pooling:
        await _prove_pooling(engine, ranks)
    else:
        await together(_prove_sampling(rank, facts) for rank in ranks)


async def _prove_sampling(engine: EngineApi, facts: CanaryFacts) -> None:
    """Sampling has kernels of its own, which may be compiled, or found missing, only at first use."""
    answer = await engine.complete(await _make_prompt(engine, facts, 32), _ANSWER_TOKENS, **_SAMPLING)
    if len(answer.tokens) != _ANSWER_TOKENS:
        raise CanaryError(f"{engine.name} gave {len(answer.tokens)} tokens of {_ANSWER_TOKENS}")


async def _prove_pooling(engine: EngineApi, ranks: list[EngineApi]) -> None:
    """No request can choose its rank, so batches are sent until each rank has counted a step."""
    before = await engine.metrics()
    for _ in range(_METRICS_POLLS):
        texts = [" ".join(random.choices(_WORDS, k=length)) for length in (2, 8) for _ in ranks]
        outputs = await engine.encode(texts)
        if len(outputs) != len(texts) or not all(outputs):
            raise CanaryError(f"{engine.name} gave {sum(map(bool, outputs))} results for {len(texts)} texts")
        if not all(math.isfinite(number) for output in outputs for number in output):
            raise CanaryError(
                f"{engine.name}'s results are not finite numbers", "Try `dtype: float32` under engine.args."
            )
        changes = _by_rank(engine, len(ranks), before, await engine.metrics())
        idle = [rank for rank, (then, now) in zip(ranks, changes, strict=True) if now.steps == then.steps]
        if len(ranks) == 1 or not idle:
            return
        await asyncio.sleep(_POLL_SECONDS)
    raise CanaryError(f"{idle[0].name} computed none of the canary's texts")


async def prove_pair(
    prefill: EngineApi,
    decode: EngineApi,
    facts: CanaryFacts,
    step_tokens: int | None,
    has_clients: Callable[[], bool],
) -> EngineMetrics:
    """Returns decode's metrics.

    Every rank of prefill hands over to every rank of decode. Clients' requests take all of those routes,
    and NIXL connects each only at its first use. In one round, each rank of decode has one sender.
    """
    senders, receivers = await prefill.ranks(), await decode.ranks()
    for turn in range(len(senders)):
        routes = [(senders[(turn + rank) % len(senders)], each) for rank, each in enumerate(receivers)]
        # The long prompt is the costly one, and these rounds bring it to every rank.
        lengths = prompt_lengths(facts, step_tokens if turn % len(receivers) == 0 else None)
        metrics = await _prove_routes(decode, routes, facts, lengths, has_clients)
    return metrics


async def _prove_routes(
    decode: EngineApi,
    routes: list[Route],
    facts: CanaryFacts,
    lengths: list[int],
    has_clients: Callable[[], bool],
) -> EngineMetrics:
    """It tries again where decode's clients may have caused a failure."""
    attempts: float = _ATTEMPTS
    while True:
        began = time.monotonic()
        try:
            return await transfer_and_compare(decode, routes, facts, lengths)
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
    decode: EngineApi, routes: list[Route], facts: CanaryFacts, lengths: list[int]
) -> EngineMetrics:
    """Sends the prompts at once, over one route to each rank of decode. Returns its metrics afterwards."""
    before, sent = await decode.metrics(), len(lengths)
    differences = await together(_compare_answers(route, facts, lengths) for route in routes)
    for _ in range(_METRICS_POLLS):
        after = await decode.metrics()
        counts = [
            (_loads(then, now, facts, sent), now.failed_loads > then.failed_loads)
            for then, now in _by_rank(decode, len(routes), before, after)
        ]
        if all(loads >= sent or has_failed for loads, has_failed in counts):
            break
        await asyncio.sleep(_POLL_SECONDS)

    for (sender, receiver), (loads, has_failed), difference in zip(routes, counts, differences, strict=True):
        route = f"from {sender.name} to {receiver.name}"
        if has_failed:
            error = UnclearError if loads else NotLoadedError
            raise error(f"the KV load {route} failed, and the prompt was computed again")
        if loads < sent:
            which = f"{sent - loads} of {sent} prompts" if loads else "the prompt"
            raise NotLoadedError(f"no KV moved {route}: decode computed {which} again")
        if difference:
            raise CanaryError(f"the KV that moved {route} gave a wrong answer to {difference}")
    return after


async def _compare_answers(route: Route, facts: CanaryFacts, lengths: list[int]) -> str | None:
    """The first prompt whose split answer is wrong, and how."""
    prompts = [await _make_prompt(route[0], facts, length) for length in lengths]
    answers = await together(
        _split_and_unsplit(*route, facts, prompt, is_recomputed=prompt is prompts[-1]) for prompt in prompts
    )
    for prompt, (split, unsplit) in zip(prompts, answers, strict=True):
        if difference := disagreement(split, unsplit, facts.dtype):
            return f"{len(prompt)} tokens: {difference}"
    return None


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
    salt = throwaway_salt()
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


def _by_rank(
    engine: EngineApi, ranks: int, before: EngineMetrics, after: EngineMetrics
) -> Iterator[tuple[EngineMetrics, EngineMetrics]]:
    if not ranks == before.ranks == after.ranks:
        raise CanaryError(f"the number of ranks in {engine.name}'s /metrics changed during the canary")
    return zip(before.by_rank or [before], after.by_rank or [after], strict=True)


def _loads(before: EngineMetrics, after: EngineMetrics, facts: CanaryFacts, sent: int) -> int:
    """How many prompts' KV arrived. Some connectors show only whether any did."""
    if not facts.counts_transfers:
        return sent if after.external_tokens > before.external_tokens else 0
    has_moved = after.transfer_bytes > before.transfer_bytes
    return int(after.transfers - before.transfers) // facts.decode_ranks if has_moved else 0
