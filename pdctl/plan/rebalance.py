"""The change to a topology that would serve other lengths better. It is offered only once it has planned."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pdctl.errors import BadInputError
from pdctl.plan.candidates.cores import cpus_of
from pdctl.plan.candidates.named_cores import region_of
from pdctl.plan.candidates.role_cores import RoleCores
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.stage import read_inputs
from pdctl.plan.memory.result import Sized
from pdctl.plan.notes import Notes
from pdctl.plan.planner import lay_out
from pdctl.plan.ratio import capacity, describe, gap_target, gives_nothing_up
from pdctl.topology.schema import PLACEMENT_KEYS, Role, RoleSpec
from pdctl.topology.workload import Lengths, WorkloadSpec
from pdctl.units import format_cpu_list

_WORTH_A_RELOAD = 1.2
_UNPLACED = dict.fromkeys(PLACEMENT_KEYS)

RoleKeys = Mapping[Role, Mapping[str, Any]]


@dataclass(frozen=True)
class Rebalance:
    layout: str
    gain: float  # in requests a second, as a factor
    lines: list[str]  # of YAML


def rebalance(inputs: Inputs, lengths: Lengths) -> Rebalance | None:
    """For a split. None where no other division is clearly better."""
    current = lay_out(inputs)
    gap = gap_target(current, lengths)
    workload = WorkloadSpec(
        prompt_tokens=lengths.prompt, answer_tokens=lengths.answer, cached_tokens=lengths.cached or None
    )
    wanted = replace(inputs, topology=inputs.topology.model_copy(update={"workload": workload}))
    with suppress(BadInputError):
        for keys in _role_changes(wanted):
            new = _laid_out(wanted, keys)
            rate, today = (min(capacity(each, lengths, gap).values()) for each in (new, current))
            if rate >= _WORTH_A_RELOAD * today and gives_nothing_up(new, current, lengths):
                lines = [f"workload: {_flow(workload.model_dump())}"]
                lines += (_role_line(role, inputs.roles[role], own) for role, own in keys.items() if own)
                return Rebalance(describe(new), round(rate / today, 2), lines)
    return None


def _laid_out(inputs: Inputs, keys: RoleKeys) -> Sized:
    roles: dict[str, RoleSpec] = {
        role: inputs.roles[role].model_copy(update=own) for role, own in keys.items()
    }
    topology = inputs.topology.model_copy(update=roles)
    return lay_out(read_inputs(topology, inputs.host, inputs.engine, inputs.model, inputs.site, inputs.arch))


def _role_changes(inputs: Inputs) -> Iterator[RoleKeys]:
    """First none. Then, where the roles' own keys fix the ratio, new values that keep to the same cores."""
    yield {}
    host, specs = inputs.host, inputs.roles
    assert host
    regions = [region_of(inputs.topology, role, host, Notes()) for role in specs]
    is_placed = any(getattr(spec, key) is not None for spec in specs.values() for key in PLACEMENT_KEYS)
    if not (is_placed or any(spec.replicas for spec in specs.values())):
        return
    allowed = {cpu for region in regions for cpu in cpus_of(region.cores)}
    cores = (replace(core, cpus=tuple(cpu for cpu in core.cpus if cpu in allowed)) for core in host.cores)
    shares = lay_out(inputs).candidate.shares
    if isinstance(shares, Mapping):
        part = replace(
            host, devices=tuple(d for d in host.devices if any(d in own for own in shares.values()))
        )
    else:
        part = replace(host, cores=tuple(core for core in cores if core.cpus))
    freed = {role: {**_UNPLACED, "replicas": None} for role in specs}
    best = _laid_out(replace(inputs, host=part), freed).candidate
    keys: dict[Role, dict[str, Any]] = {role: {} for role in specs}
    for role in specs:
        own = best.shares.roles[role] if isinstance(best.shares, RoleCores) else ()
        if is_placed and isinstance(best.shares, Mapping):
            keys[role] |= {**_UNPLACED, "devices": tuple(sorted(each.index for each in best.shares[role]))}
        elif any(region.exact for region in regions):
            keys[role] |= {**_UNPLACED, "cpus": cpus_of(own)}
        elif is_placed:  # the workload divides nodes that both roles name
            keys[role] |= {**_UNPLACED, "numa": tuple(sorted({core.node for core in own}))}
        if specs[role].replicas:
            keys[role]["replicas"] = best.shapes[role].replicas
    yield keys


def _role_line(role: Role, spec: RoleSpec, keys: Mapping[str, Any]) -> str:
    dropped = [key for key, value in keys.items() if value is None and getattr(spec, key) is not None]
    kept = spec.model_dump(exclude_defaults=True).keys() - keys.keys()
    remarks = [f"in place of `{key}`" for key in dropped] + ["keep its other keys"] * bool(kept)
    return f"{role}: {_flow(keys)}" + (f"  # {'; '.join(remarks)}" if remarks else "")


def _flow(keys: Mapping[str, Any]) -> str:
    values = {
        key: format_cpu_list(value) if isinstance(value, tuple) else value for key, value in keys.items()
    }
    return "{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in values.items() if value) + "}"
