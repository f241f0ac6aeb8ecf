"""Choosing the division of a host that serves the topology's workload best."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pdctl.errors import BadInputError
from pdctl.plan.candidates.cores import speed
from pdctl.plan.candidates.divisions import divisions
from pdctl.plan.candidates.role_cores import RoleCores
from pdctl.plan.connectors.tmpfs import Tmpfs
from pdctl.plan.forecast.estimate import card_of
from pdctl.plan.forecast.speed import MAX_BATCH, EngineSpeed, engine_speed
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.result import Sized
from pdctl.plan.notes import count
from pdctl.topology.schema import Role
from pdctl.topology.workload import Lengths

_NEAR_TIE = 1.1  # a forecast can't tell layouts apart that are closer than this
_PREFILL_LOAD = 0.85  # any busier, and its queue grows steeply
_USEFUL_CONTEXT = 32768
_GAP = 0.1  # faster than people read
_GAP_SLACK = 2  # times a lone stream's gap, for a model that is too slow for that


def balanced(usual: Sized, size: Callable[[Inputs], Sized]) -> Sized:
    """The `usual` layout, unless another that `size` can fit is clearly better for the workload."""
    inputs = usual.candidate.inputs
    if not inputs.topology.workload or len(inputs.roles) < 2:
        return usual
    if not (inputs.host and (inputs.on_cpu or card_of(inputs.host, inputs.platform.name))):
        reason = "pdctl has no figures for this hardware; `replicas` sets another ratio"
        return _explained(usual, "not from the workload", reason)
    lengths, others = inputs.topology.workload.lengths, []
    options = divisions(usual.candidate)
    for option in options:
        with suppress(BadInputError):
            others.append(size(option))
    layouts = [usual, *(each for each in others if gives_nothing_up(each, usual, lengths))]
    gap = gap_target(usual, lengths)
    rates = [capacity(each, lengths, gap) for each in layouts]
    best = max(min(each.values()) for each in rates)
    # The plainest of those near the best, so that noise in the machine's timings does not decide.
    index = next(i for i, each in enumerate(rates) if _NEAR_TIE * min(each.values()) >= best)
    own = rates[index]
    reason = f"for {lengths}, within token gaps of {1000 * gap:.0f} ms, "
    if index:
        gain = min(own.values()) / min(rates[0].values())
        reason += f"it should serve {gain:.1f}× as many requests as {describe(usual)}"
    else:
        reason += f"{min(own, key=own.__getitem__)} is the limit, but "
        reason += (
            "no other division does clearly better" if options else "there is no choice left to the plan"
        )
    if len(layouts) <= len(options):
        reason += "; some divisions don't fit"
    return _explained(layouts[index], describe(layouts[index]), reason)


def describe(sized: Sized) -> str:
    """Such as `4 prefills on 170 cores and 2 decodes on 84`."""
    shares, shapes = sized.candidate.shares, sized.candidate.shapes
    assert shares
    owned, unit = (shares.roles, "core") if isinstance(shares, RoleCores) else (shares, "device")
    return " and ".join(
        f"{count(shapes[role].replicas, role)} on {count(len(own), unit)}" for role, own in owned.items()
    )


def gap_target(sized: Sized, lengths: Lengths, role: Role = "decode") -> float:
    """The token gap at which to compare other layouts with this one. A slow model is allowed a longer one."""
    lone = max(each.step_seconds(1, lengths.context) for each in busy_speeds(sized, role))
    return max(_GAP, _GAP_SLACK * lone)


def capacity(sized: Sized, lengths: Lengths, gap: float) -> dict[Role, float]:
    """The requests a second that each role sustains on its own cores."""
    return {
        "prefill": prompts_a_second(sized, "prefill", lengths),
        "decode": answers_a_second(sized, "decode", lengths, gap),
    }


def prompts_a_second(sized: Sized, role: Role, lengths: Lengths) -> float:
    times = (each.prompt_seconds(lengths.uncached, lengths.cached) for each in busy_speeds(sized, role))
    return _PREFILL_LOAD * sum(1 / seconds for seconds in times)


def answers_a_second(sized: Sized, role: Role, lengths: Lengths, gap: float) -> float:
    return sum(batch / step for batch, step in full_batches(sized, role, lengths, gap)) / lengths.answer


def full_batches(sized: Sized, role: Role, lengths: Lengths, gap: float) -> list[tuple[int, float]]:
    """For each scheduler, the most streams that it runs within that token gap, and their step's seconds."""
    held = sized.footprints[role].cache
    most = sized.candidate.settings[role].get("max-num-seqs") or MAX_BATCH
    if held.block_bytes and sized.kv_cache_bytes[role]:
        most = min(most, max(1, int(held.requests_in(sized.kv_cache_bytes[role], lengths.context))))
    batches = []
    for each in busy_speeds(sized, role):
        step = partial(each.step_seconds, context=lengths.context)
        batch = bisect_right(range(1, most + 1), gap, key=step)
        batches.append((batch, step(max(1, batch))))
    return batches


def busy_speeds(sized: Sized, role: Role) -> list[EngineSpeed]:
    """One for each scheduler of the role, while all engines work."""
    candidate, placed = sized.candidate, sized.placed
    assert candidate.inputs.host
    core_of = {cpu: core for core in candidate.inputs.host.cores for cpu in core.cpus}
    shape, engines = candidate.shapes[role], placed.of(role)
    if not candidate.inputs.on_cpu:
        size = shape.tensor_parallel
        one = engine_speed(candidate.inputs, candidate.dtype, size, size, size)
        return [one] * (shape.replicas * shape.data_parallel)
    # Only decodes are bound by a node's bandwidth, so an engine shares that only within its role.
    threads = Counter(rank.memory_node for each in engines for rank in each.ranks for _ in rank.cpus)
    speeds = []
    for engine in engines:
        cores = speed(tuple(core_of[cpu] for rank in engine.ranks for cpu in rank.cpus))
        nodes = sum(len(rank.cpus) / threads[rank.memory_node] for rank in engine.ranks)
        groups = shape.data_parallel
        one = engine_speed(
            candidate.inputs, candidate.dtype, cores / groups, nodes / groups, shape.tensor_parallel
        )
        speeds += [one] * groups
    return speeds


def gives_nothing_up(other: Sized, usual: Sized, lengths: Lengths) -> bool:
    """A division that fits only with a slower dtype, a short context or idle cores does not count."""
    useful = min(usual.max_model_len, max(_USEFUL_CONTEXT, 2 * (lengths.prompt + lengths.answer)))
    ours, theirs = other.candidate, usual.candidate
    return (
        ours.dtype == theirs.dtype
        and ours.connector.name in (theirs.connector.name, Tmpfs.name)
        and _most_sockets(other) <= _most_sockets(usual)
        and other.max_model_len >= useful
        and len(other.notes.warnings) <= len(usual.notes.warnings)
        and not (
            other.placed.shared_cpus if ours.inputs.on_cpu else max(other.placed.device_users.values()) > 1
        )
    )


def _most_sockets(sized: Sized) -> int:
    """That one engine spans. Its ranks meet at every layer, which is slow between sockets."""
    host = sized.candidate.inputs.host
    socket_of = {cpu: core.socket for core in (host.cores if host else ()) for cpu in core.cpus}
    return max(len({socket_of[cpu] for cpu in each.cpus}) for each in sized.placed.placements)


def _explained(sized: Sized, value: str, reason: str) -> Sized:
    notes = sized.notes.copy()
    notes.choose("ratio", value, reason)
    return replace(sized, notes=notes)
