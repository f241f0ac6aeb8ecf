"""Placed in; Sized out, with the caches as large as is useful and the context as long as they hold."""

import math
from collections.abc import Mapping, Sequence

from pdctl.plan.candidates.result import Candidate
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.budgets import list_budgets
from pdctl.plan.memory.footprint import footprint
from pdctl.plan.memory.result import KV_STEP, REQUEST_TOKENS, SHORTEST_CONTEXT, Budget, Footprint, Sized
from pdctl.plan.memory.shortfall import check_budget, check_headroom, check_own_cache
from pdctl.plan.memory.staging import least_staging, size_staging
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement.result import Placed
from pdctl.topology.schema import Role
from pdctl.units import GIB, format_size

UNMEASURED_CONTEXT = 32768  # the cap where the memory is not known
_USEFUL_CONTEXT = 32768  # an estimate of other needs never makes a context shorter than this
_HOST_SHARE = 0.8  # of the free host memory that a default cache may take
_SURE_SHARE = 0.95  # of a cache with windows or states, whose blocks a backend may size a little differently
_CROWDED = 1.25  # full-length requests; with room for fewer, one of them fills a cache


def size_memory(placed: Placed, *, overdraw: bool = False) -> Sized:
    """A budget that is too small raises DoesNotFitError, or with `overdraw` gives a warning."""
    candidate, inputs, notes = placed.candidate, placed.candidate.inputs, placed.notes.copy()
    specs, longest = inputs.roles, candidate.longest_context
    shortest = inputs.user.max_model_len or min(longest, SHORTEST_CONTEXT)
    footprints = {role: footprint(placed, role, notes) for role in specs}
    stages = candidate.connector.stages
    staging_floor = least_staging(inputs, footprints["prefill"].cache, shortest) if stages else 0
    budgets = list_budgets(placed, inputs.host, footprints, staging_floor) if inputs.host else []
    least = {role: specs[role].kv_cache or footprints[role].least_kv(shortest) for role in specs}
    for budget in budgets:
        check_budget(candidate, budget, least, footprints, notes, overdraw=overdraw)
    if not budgets or not (inputs.on_cpu or any(budget.is_device for budget in budgets)):
        longest = inputs.user.max_model_len or min(longest, UNMEASURED_CONTEXT)
    caches, reasons, context, cause = {}, {}, longest, "the KV cache holds no more"
    for role, needs in footprints.items():
        if given := specs[role].kv_cache:
            check_own_cache(candidate, role, given, needs)
            caches[role], reasons[role] = given, "set in the topology"
        else:
            caches[role], reasons[role] = _default_cache(inputs, role, needs, longest, least, budgets)
        context = min(context, _longest_in(needs, caches[role], shortest, longest))
    for budget in budgets:
        check_headroom(budget, caches, notes)
    staging = 0
    if staging_floor:
        cache = footprints["prefill"].cache
        limits = [
            (staging_floor + _spare(budget, caches, budget.staging_files) // KV_STEP * KV_STEP, budget.name)
            for budget in budgets
            if budget.staging_files
        ]
        staging = size_staging(inputs, cache, context, limits, notes)
        if (staged := cache.longest_in(staging, context, at_rest=True)) < context:
            context, cause = staged, "the staging file holds no more"
    for role, size in caches.items():
        _explain_cache(inputs, role, footprints[role], size, context, reasons[role], notes)
    notes.choose("max-model-len", *_explain_context(candidate, context, cause if context < longest else None))
    return Sized(placed, context, caches, staging, footprints, tuple(budgets), notes)


def _longest_in(needs: Footprint, size: int, shortest: int, longest: int) -> int:
    if not size:
        return longest
    held = needs.cache.longest_in(size, longest)
    if needs.cache.is_plain:
        return held
    return max(min(held, shortest), needs.cache.longest_in(int(size * _SURE_SHARE), longest))


def _spare(budget: Budget, caches: Mapping[Role, int], takers: int) -> int:
    """What each of the things that may grow into a budget can add."""
    share, room = 1 if budget.is_device or budget.is_tmpfs else _HOST_SHARE, max(0, budget.room(caches))
    # A tmpfs must never fill up. Elsewhere, a reserve that no cache could leave is given up.
    room = max(0, room - budget.reserve) if budget.is_tmpfs or room >= budget.reserve else room
    return int(share * room / takers)


def _default_cache(
    inputs: Inputs,
    role: Role,
    needs: Footprint,
    context: int,
    least: Mapping[Role, int],
    budgets: Sequence[Budget],
) -> tuple[int, str]:
    mine = [budget for budget in budgets if budget.caches[role]]
    if not needs.cache.block_bytes:
        return least[role], "the model keeps no KV"
    if inputs.on_cpu:
        usual = f"{count(needs.requests, 'request')} of {min(context, REQUEST_TOKENS):,} tokens"
        size, reason = needs.wanted_kv(context), f"room for {usual}, and for two of full length"
    elif any(budget.is_device for budget in mine):
        size, reason = max(budget.capacity for budget in mine), ""
    else:
        return 0, "the device's memory is not known, so vLLM measures it"
    for budget in mine:
        open_caches = sum(n for other, n in budget.caches.items() if not inputs.roles[other].kv_cache)
        most = least[role] + _spare(budget, least, open_caches)
        useful = math.ceil(needs.least_kv(min(context, _USEFUL_CONTEXT)) / _SURE_SHARE / GIB) * GIB
        most = min(most, max(useful, most - budget.headroom.total() // open_caches))
        # Coarse steps keep the size the same while free memory wanders.
        step = GIB if most >= 8 * GIB else KV_STEP
        if most < size:
            size, reason = most // step * step, f"what {budget.name} has room for"
    return max(size, least[role]), reason


def _explain_cache(
    inputs: Inputs, role: Role, needs: Footprint, size: int, context: int, reason: str, notes: Notes
) -> None:
    subject, cache = f"{role} KV cache", needs.cache
    if not (size and cache.block_bytes):
        notes.choose(subject, "none" if size else "vLLM's choice", reason)
        return
    notes.choose(subject, f"{format_size(size)} a rank, {cache.tokens_in(size, context):,} tokens", reason)
    if cache.requests_in(size, context) < _CROWDED and needs.requests > 1 and not inputs.model.assumed:
        shorter = cache.longest_in(size // 2, context)
        fix = f"`max-model-len: {shorter}` leaves room for two" if shorter else "give it a larger `kv_cache`"
        notes.warn(f"one request of {context:,} tokens fills a KV cache, and the others then wait: {fix}")


def _explain_context(candidate: Candidate, context: int, cause: str | None) -> tuple[int | str, str]:
    inputs = candidate.inputs
    if inputs.user.max_model_len:
        return context, "set in the topology"
    if candidate.leaves_length_to_vllm:
        return "auto", "left to vLLM, since the model's config could not be read"
    if inputs.model.assumed:
        return context, "a guess, since the model's config could not be read"
    if context == inputs.model.max_positions and inputs.is_pooling:
        return context, "left to vLLM, which takes less if the model's tokenizer does"
    if context == inputs.model.max_positions:
        return context, "all of the model's positions"
    cause = cause or "the memory is not known"
    if context == candidate.whole_prompt_tokens:
        cause = "one step must take a whole prompt; set it for more"
    return context, f"capped from {inputs.model.max_positions:,}, since {cause}"
