"""Sizing the KV caches and the context, and saying by how much they don't fit."""

import math
import shlex
from collections.abc import Mapping, Sequence

from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.budgets import Budget
from pdctl.plan.memory.sizes import (
    KV_STEP,
    SHORTEST_CONTEXT,
    Footprint,
    RoleShape,
    Sizes,
    accelerator_dtype,
    footprint,
    longest_context,
)
from pdctl.plan.notes import Notes
from pdctl.plan.placement.layout import DoesNotFitError
from pdctl.topology.schema import Role
from pdctl.units import GIB, MIB, format_size

UNMEASURED_CONTEXT = 32768  # the cap where the memory is not known
_HOST_SHARE = 0.8  # of the free host memory that a default cache may take


def shapes_without_host(inputs: PlanInputs) -> dict[Role, RoleShape]:
    shapes = {}
    for role, spec in inputs.topology.roles.items():
        devices = 0 if inputs.on_cpu else len(spec.devices or ())
        size = spec.tensor_parallel or max(1, devices // (spec.replicas or devices or 1))
        shapes[role] = RoleShape(spec.replicas or max(1, devices // size), size)
    return shapes


def size_without_host(inputs: PlanInputs, shapes: Mapping[Role, RoleShape], notes: Notes) -> Sizes:
    dtype = inputs.user.dtype or ("bfloat16" if inputs.on_cpu else accelerator_dtype(inputs.model))
    if inputs.on_cpu and not inputs.user.dtype:
        notes.assume("the CPUs have native bfloat16; for others, set `dtype: float32` under engine.args")
    return fit(inputs, dtype, shapes, [], notes)


def fit(
    inputs: PlanInputs,
    dtype: str,
    shapes: Mapping[Role, RoleShape],
    budgets: Sequence[Budget],
    notes: Notes,
    *,
    overdraw: bool = False,
) -> Sizes:
    """The caches as large as is useful, and the context as long as they hold.

    A budget that is too small raises DoesNotFitError, or with `overdraw` gives a warning.
    """
    specs, longest = inputs.topology.roles, longest_context(inputs)
    footprints = {role: footprint(inputs, dtype, shape.tensor_parallel) for role, shape in shapes.items()}
    shortest = inputs.user.max_model_len or min(longest, SHORTEST_CONTEXT)
    least = {role: specs[role].kv_cache or footprints[role].kv_for(shortest) for role in shapes}
    for budget in budgets:
        if _room(budget, least) < 0:
            error = _shortfall(inputs, budget, least, footprints, dtype)
            if not overdraw:
                raise error
            notes.warn(f"if the guess at the model is right, {error.message}")
        elif (short := budget.reserve - _room(budget, least)) > 0:
            notes.warn(
                f"an engine may fail to start or restart: {budget.name} is {format_size(short)} short of "
                f"room for {budget.reserved_for}; {_ways_to_enlarge(inputs, budget, least, footprints)[0]}"
            )
    if not budgets or not (inputs.on_cpu or any(budget.is_device for budget in budgets)):
        longest = inputs.user.max_model_len or min(longest, UNMEASURED_CONTEXT)
    caches = {}
    for role, needs in footprints.items():
        if given := specs[role].kv_cache:
            _check_own_cache(inputs, role, given, needs)
            caches[role], reason = given, "set in the topology"
        else:
            caches[role], reason = _default_cache(inputs, role, needs, longest, least, budgets)
        held = f"{format_size(caches[role])} a rank, {needs.tokens_in(caches[role]):,} tokens"
        notes.choose(f"{role} KV cache", held if caches[role] else "vLLM's choice", reason)
    context = min([longest, *(footprints[role].tokens_in(size) for role, size in caches.items() if size)])
    notes.choose("max-model-len", *_explain_context(inputs, context, longest))
    return Sizes(dtype, context, shapes, caches)


def tmpfs_shortage(
    inputs: PlanInputs, budgets: Sequence[Budget], sizes: Sizes, more_bytes: int
) -> str | None:
    """Why the tmpfs can't take this much beside prefill's pools, and the fix. None if it can."""
    budget = next((each for each in budgets if each.is_tmpfs and each.caches["prefill"]), None)
    if budget is None:
        return "the size of the tmpfs is not known; set transfer.tmpfs.path to a folder for `up` to mount"
    short = more_bytes + budget.reserve - _room(budget, sizes.kv_cache_bytes)
    if short <= 0:
        return None
    # Given more room, a prefill cache that the tmpfs has capped would take it first.
    needs = footprint(inputs, sizes.dtype, sizes.shapes["prefill"].tensor_parallel)
    wanted = inputs.topology.roles["prefill"].kv_cache or needs.wanted_kv(longest_context(inputs))
    growth = budget.caches["prefill"] * max(0, wanted - sizes.kv_cache_bytes["prefill"])
    fixes = ", or ".join(_ways_to_resize(budget, budget.capacity + short + growth))
    return f"{budget.name} is {format_size(short)} short of room for it; {fixes}"


def _room(budget: Budget, caches: Mapping[Role, int]) -> int:
    kv_bytes = sum(caches[role] * number for role, number in budget.caches.items())
    return budget.capacity - budget.weights - budget.overhead - kv_bytes


def _default_cache(
    inputs: PlanInputs,
    role: Role,
    needs: Footprint,
    context: int,
    least: Mapping[Role, int],
    budgets: Sequence[Budget],
) -> tuple[int, str]:
    mine = [budget for budget in budgets if budget.caches[role]]
    if inputs.on_cpu:
        size, reason = needs.wanted_kv(context), "twice the weights, and two full contexts at least"
    elif any(budget.is_device for budget in mine):
        size, reason = max(budget.capacity for budget in mine), ""
    else:
        return 0, "the device's memory is not known, so vLLM measures it"
    for budget in mine:
        open_caches = sum(
            n for other, n in budget.caches.items() if not inputs.topology.roles[other].kv_cache
        )
        share = 1 if budget.is_device or budget.is_tmpfs else _HOST_SHARE
        room = _room(budget, least)
        # A tmpfs must never fill up. Elsewhere, a reserve that no cache could leave is given up.
        room = max(0, room - budget.reserve) if budget.is_tmpfs or room >= budget.reserve else room
        most = least[role] + int(share * room / open_caches)
        # Coarse steps keep the size the same while free memory wanders.
        step = GIB if most >= 8 * GIB else KV_STEP
        if most < size:
            size, reason = most // step * step, f"what {budget.name} has room for"
    return max(size, least[role]), reason


def _explain_context(inputs: PlanInputs, context: int, longest: int) -> tuple[int | str, str]:
    if inputs.user.max_model_len:
        return context, "set in the topology"
    if inputs.leaves_length_to_vllm:
        return "auto", "left to vLLM, since the model's config could not be read"
    if inputs.model.assumed:
        return context, "a guess, since the model's config could not be read"
    if context == inputs.model.max_positions:
        return context, "all of the model's positions"
    cause = "the KV cache holds no more" if context < longest else "the memory is not known"
    if context == inputs.whole_prompt_tokens:
        cause = "one step must take a whole prompt; set it for more"
    return context, f"capped from {inputs.model.max_positions:,}, since {cause}"


def _check_own_cache(inputs: PlanInputs, role: Role, size: int, needs: Footprint) -> None:
    wanted, held = inputs.user.max_model_len or needs.block_size, needs.tokens_in(size)
    if held < wanted:
        shorter = f", or `max-model-len: {held}`" if held else ""
        raise DoesNotFitError(
            f"{role}.kv_cache of {format_size(size)} holds {held:,} tokens, and a request needs {wanted:,}",
            f"Set `kv_cache: {math.ceil(needs.kv_for(wanted) / MIB)}MiB` or more{shorter}.",
            needs.kv_for(wanted) - size,
        )


def _shortfall(
    inputs: PlanInputs,
    budget: Budget,
    least: Mapping[Role, int],
    footprints: Mapping[Role, Footprint],
    dtype: str,
) -> DoesNotFitError:
    short = -_room(budget, least)
    needed, for_kv = budget.capacity + short, budget.capacity - budget.weights - budget.overhead
    parts = {f"{dtype} weights": budget.weights, "KV cache": for_kv + short, "overhead": budget.overhead}
    listed = ", ".join(f"{format_size(size)} of {name}" for name, size in parts.items() if size)
    message = (
        f"{budget.name} is {format_size(short)} short: it has {format_size(budget.capacity)} free, "
        f"and needs {format_size(needed)} ({listed})"
    )
    fixes = []
    each = for_kv // max(1, sum(budget.caches.values())) // MIB * MIB
    tokens = min((footprints[role].tokens_in(each) for role in budget.caches), default=0)
    if tokens and any(inputs.topology.roles[role].kv_cache for role in budget.caches):
        fixes.append(f"set `kv_cache: {each // MIB}MiB` ({tokens:,} tokens)")
    elif tokens:
        fixes.append(f"set `max-model-len: {tokens}` under engine.args")
    elif budget.weights and (for_weights := budget.weights - short) > 0:
        parameters = inputs.model.parameters * for_weights / budget.weights
        fixes.append(f"use a model of up to {parameters / 1e9:.2g} billion parameters, or a quantized one")
    if budget.is_tmpfs:
        fixes[:0] = _ways_to_enlarge(inputs, budget, least, footprints)
    else:
        fixes.append(budget.fix)
        if len(budget.caches) > 1 or (budget.weights and not tokens and len(footprints) > 1):
            fixes.append("use a `unified:` role, which needs only one engine")
    fix = ", or ".join(fixes)
    return DoesNotFitError(message, f"{fix[0].upper()}{fix[1:]}.", short)


def _ways_to_enlarge(
    inputs: PlanInputs, budget: Budget, least: Mapping[Role, int], footprints: Mapping[Role, Footprint]
) -> list[str]:
    if not budget.is_tmpfs:
        return [budget.fix]
    wanted = {
        role: max(least[role], footprints[role].wanted_kv(longest_context(inputs))) for role in footprints
    }
    return _ways_to_resize(budget, budget.capacity - _room(budget, wanted) + budget.reserve)


def _ways_to_resize(budget: Budget, size_bytes: int) -> list[str]:
    size = math.ceil((budget.taken + size_bytes) / GIB)
    return [
        f"run `sudo mount -o remount,size={size}G {shlex.quote(budget.name)}`",
        f"start the container with `--shm-size={size}g`",
    ]
