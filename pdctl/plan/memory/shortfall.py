"""Saying by how much a deployment does not fit, and what would."""

import math
import shlex
from collections.abc import Mapping

from pdctl.host.machine import Host
from pdctl.plan.advice import USE_CPUS, Advice, set_flag, set_in_roles, use_connector, use_unified
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.inputs.model_sizes import parallel_sizes
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.budgets import tmpfs_mount
from pdctl.plan.memory.result import Budget, DoesNotFitError, Footprint, Sized
from pdctl.plan.memory.shm import LARGEST_QUEUE_BYTES
from pdctl.plan.memory.staging import wanted_staging
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role
from pdctl.units import GIB, MIB, format_size

Footprints = Mapping[Role, Footprint]


def check_budget(
    candidate: Candidate,
    budget: Budget,
    least: Mapping[Role, int],
    footprints: Footprints,
    notes: Notes,
    *,
    overdraw: bool,
) -> None:
    if budget.room(least) < 0:
        error = _shortfall(candidate, budget, least, footprints)
        if not overdraw:
            raise error
        notes.warn(f"if the guess at the model is right, {error.message}")
    elif (short := budget.reserve - budget.room(least)) > 0:
        fix = _ways_to_enlarge(candidate, budget, least, footprints)[0]
        notes.warn(
            f"an engine may fail to start or restart: {budget.name} is {format_size(short)} short of "
            f"room for {' and '.join(budget.reserves)}; {fix}"
        )


def check_headroom(budget: Budget, caches: Mapping[Role, int], notes: Notes) -> None:
    if budget.headroom and (short := budget.headroom.total() - max(0, budget.room(caches))) > 0:
        notes.warn(
            f"an engine may run out of memory: {budget.name} is about {format_size(short)} short of room for "
            f"{' and '.join(budget.headroom)}; set a smaller `kv_cache`, or {budget.fix}"
        )


def check_own_cache(candidate: Candidate, role: Role, size: int, needs: Footprint) -> None:
    wanted = candidate.inputs.user.max_model_len or min(needs.cache.block_size, candidate.longest_context)
    if (held := needs.cache.longest_in(size, wanted)) < wanted:
        enough = math.ceil(needs.least_kv(wanted) / MIB)
        alike = [name for name, spec in candidate.inputs.roles.items() if spec.kv_cache == size]
        raise DoesNotFitError(
            f"{role}.kv_cache of {format_size(size)} holds {held:,} tokens, and a request needs {wanted:,}",
            [
                set_in_roles(f"set `kv_cache: {enough}MiB` or more", alike, kv_cache=enough * MIB),
                *([set_flag("max-model-len", held)] if held else []),
            ],
            needs.least_kv(wanted) - size,
        )


def prefill_pool_shortage(sized: Sized) -> str | None:
    """Why the tmpfs can't give prefill the cache that it would have elsewhere, and the fix."""
    inputs, budget = sized.candidate.inputs, _pool_budget(sized)
    if not sized.candidate.connector.keeps_pools:
        return None
    if inputs.host is None:
        pools = sized.candidate.shapes["prefill"].replicas * sized.pool_bytes("prefill")
        is_short = (inputs.topology.kubernetes.shm or math.inf) < pools + LARGEST_QUEUE_BYTES
        return "kubernetes.shm is too small for it" if is_short else None
    if inputs.site.user_id and not tmpfs_mount(inputs, inputs.host, 0).exists:
        return "transfer.tmpfs.path is no tmpfs, which only root can mount"
    if budget is None:
        return None
    wanted = _wanted_pool(sized)
    for other in sized.budgets:  # no cache could be larger than the memory beside the weights
        if other.caches["prefill"] and not other.is_tmpfs:
            wanted = min(wanted, other.room(dict.fromkeys(sized.footprints, 0)) // other.caches.total())
    short = budget.reserve - budget.room({"prefill": wanted})
    return _describe(budget, short, short) if short > 0 else None


def decode_pool_shortage(sized: Sized, host: Host) -> str | None:
    """Why the tmpfs can't take decode's caches beside prefill's, and the fix. None if it can."""
    if not tmpfs_mount(sized.candidate.inputs, host, 0).exists:  # pdctl mounts one that is large enough
        return None
    if (budget := _pool_budget(sized)) is None:
        return "the size of the tmpfs is not known; set transfer.tmpfs.path to a folder for `up` to mount"
    pools = sized.candidate.shapes["decode"].replicas * sized.pool_bytes("decode")
    if (short := pools + budget.reserve - budget.room(sized.kv_cache_bytes)) <= 0:
        return None
    # Given more room, a prefill cache that the tmpfs has capped would take it first.
    growth = max(0, _wanted_pool(sized) - sized.kv_cache_bytes["prefill"])
    return _describe(budget, short, short + budget.caches["prefill"] * growth)


def _pool_budget(sized: Sized) -> Budget | None:
    return next((each for each in sized.budgets if each.is_tmpfs and each.caches["prefill"]), None)


def _wanted_pool(sized: Sized) -> int:
    given = sized.candidate.inputs.roles["prefill"].kv_cache
    return given or sized.footprints["prefill"].wanted_kv(sized.candidate.longest_context)


def _describe(budget: Budget, short: int, more_bytes: int) -> str:
    fixes = ", or ".join(_ways_to_resize(budget, budget.capacity + more_bytes))
    return f"{budget.name} is {format_size(short)} short of room for it; {fixes}"


def _shortfall(
    candidate: Candidate, budget: Budget, least: Mapping[Role, int], footprints: Footprints
) -> DoesNotFitError:
    short = -budget.room(least)
    needed, for_kv = budget.capacity + short, budget.capacity - budget.weights - budget.overhead
    rest = "staging and overhead" if budget.staging_files else "overhead"
    parts = {f"{candidate.dtype} weights": budget.weights, "KV cache": for_kv + short, rest: budget.overhead}
    listed = ", ".join(f"{format_size(size)} of {name}" for name, size in parts.items() if size)
    message = (
        f"{budget.name} is {format_size(short)} short: it has {format_size(budget.capacity)} free, "
        f"and needs {format_size(needed)} ({listed})"
    )
    smaller = _ways_to_shrink(candidate, budget, footprints, for_kv, short)
    larger = [*map(Advice, _ways_to_enlarge(candidate, budget, least, footprints))]
    if budget.is_tmpfs:
        has_files = budget.caches or budget.staging_files
        return DoesNotFitError(
            message, [*larger, *smaller, *[use_connector("nixl")] * bool(has_files)], short
        )
    advice = [*smaller, *_more_ranks(candidate.inputs, budget), *larger]
    if len(footprints) > 1:
        advice.append(use_unified(candidate.inputs.topology))
    if budget.is_device and for_kv < 0:
        advice.append(USE_CPUS)
    return DoesNotFitError(message, advice, short)


def _ways_to_shrink(
    candidate: Candidate, budget: Budget, footprints: Footprints, for_kv: int, short: int
) -> list[Advice]:
    each, longest = for_kv // max(1, budget.caches.total()) // MIB * MIB, candidate.longest_context
    tokens = min((footprints[role].cache.longest_in(each, longest) for role in budget.caches), default=0)
    if tokens and any(candidate.inputs.roles[role].kv_cache for role in budget.caches):
        text = f"set `kv_cache: {each // MIB}MiB` ({tokens:,} tokens)"
        return [set_in_roles(text, footprints, kv_cache=each)]
    if tokens:
        return [set_flag("max-model-len", tokens)]
    if budget.weights and (for_weights := budget.weights - short) > 0:
        parameters = candidate.inputs.model.parameters * for_weights / budget.weights
        unit = 10 ** math.floor(math.log10(parameters) - 1)  # two digits, rounded down
        billions = parameters // unit * unit / 1e9
        return [Advice(f"use a model of up to {billions:g} billion parameters, or a quantized one")]
    return []


def _more_ranks(inputs: Inputs, budget: Budget) -> list[Advice]:
    """Left open, the size is already the largest that the role's devices allow."""
    given = {role: size for role, spec in inputs.roles.items() if (size := spec.tensor_parallel)}
    larger = [size for size in parallel_sizes(inputs) if size > min(given.values(), default=math.inf)]
    if not (budget.is_device and larger):
        return []
    return [set_in_roles(f"set `tensor_parallel: {larger[0]}`", given, tensor_parallel=larger[0])]


def _ways_to_enlarge(
    candidate: Candidate, budget: Budget, least: Mapping[Role, int], footprints: Footprints
) -> list[str]:
    if not budget.is_tmpfs:
        return [budget.fix]
    longest = candidate.longest_context
    wanted = {role: max(least[role], footprints[role].wanted_kv(longest)) for role in footprints}
    size = budget.capacity - budget.room(wanted) + budget.reserve
    if budget.staging_files and not candidate.inputs.topology.transfer.tmpfs.staging:
        size += budget.staging_files * wanted_staging(footprints["prefill"].cache, longest)
    return _ways_to_resize(budget, size)


def _ways_to_resize(budget: Budget, size_bytes: int) -> list[str]:
    size = math.ceil((budget.taken + size_bytes) / GIB)
    return [
        f"run `sudo mount -o remount,size={size}G {shlex.quote(budget.name)}`",
        f"start the container with `--shm-size={size}g`",
    ]
