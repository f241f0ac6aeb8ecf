"""vLLM's kinds of parallelism that pdctl does not plan, and the nearest layout that it does."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pdctl.errors import BadInputError
from pdctl.plan.command.user_settings import role_flags
from pdctl.plan.notes import count
from pdctl.topology.limits import ONE_HOST, own_engines
from pdctl.topology.schema import EngineSpec, Role, RoleSpec, Topology
from pdctl.topology.script_settings import vllm_number

_DATA, _PIPELINE, _CONTEXT = "data-parallel-size", "pipeline-parallel-size", "prefill-context-parallel-size"
_NO_DATA = "pdctl has no data parallelism"
_DATA_VARIABLE = "VLLM_DP_SIZE"  # vLLM reads it where the flag is not given
# The one value, if any, at which each asks for nothing, and what is true of any other.
_UNPLANNED: dict[str, tuple[int | None, str]] = {
    _DATA: (1, _NO_DATA),
    _PIPELINE: (1, "pdctl has no pipeline parallelism"),
    _CONTEXT: (1, "pdctl has no context parallelism for prefill"),
    "nnodes": (1, ONE_HOST.fact),
    "node-rank": (0, ONE_HOST.fact),
    "data-parallel-size-local": (1, _NO_DATA),
    # With any of these, vLLM takes an engine for one rank of several.
    **dict.fromkeys(("data-parallel-rank", "data-parallel-external-lb"), (None, _NO_DATA)),
    _DATA_VARIABLE: (1, _NO_DATA),
    "data-parallel-start-rank": (0, _NO_DATA),
}
_LARGEST_ENGINE, _MOST_RANKS = 64, 256

Flags = Mapping[Role, Mapping[str, Any]]
TryPlan = Callable[[Topology], object]  # raises for one that does not plan


def refuse_parallelism(topology: Topology, platform: str, try_plan: TryPlan | None) -> None:
    """With `try_plan`, it advises a layout that plans."""
    flags = {role: role_flags(topology, role) for role in topology.roles}
    for role, spec in topology.roles.items():
        flags[role][_DATA_VARIABLE] = {**topology.engine.env, **spec.env}.get(_DATA_VARIABLE)
    asked = {
        flag: value
        for own in flags.values()
        for flag, (idle, _) in _UNPLANNED.items()
        if (value := own.get(flag)) is not None and value is not False and str(value) != str(idle)
    }
    if not asked:
        return
    given = " and ".join(f"`{flag}: {str(value)[:20]}`" for flag, value in asked.items())
    facts = ", and ".join(dict.fromkeys(_UNPLANNED[flag][1] for flag in asked))
    nearest = _advice(topology, flags, try_plan) if try_plan else "Use `replicas` and `tensor_parallel`."
    raise BadInputError(
        f"the topology has {given}, but {facts}",
        f"{nearest} To keep this layout, {own_engines(topology.roles, platform)}.",
    )


def _advice(topology: Topology, flags: Flags, try_plan: TryPlan) -> str:
    obstacles = []
    for nearest in _nearest(topology, flags):
        try:
            try_plan(nearest)
        except BadInputError as error:
            obstacles.append(error.message)
            continue
        shapes = "; ".join(_shape(role, spec) for role, spec in nearest.roles.items())
        experts = " An engine's ranks then share its experts out." * _shares_experts(flags)
        return f"In place of those settings, set {shapes}.{experts}"
    return f"pdctl has replicas and tensor parallelism, but no such layout plans yet, since {obstacles[0]}."


def _shares_experts(flags: Flags) -> bool:
    return any(own.get("enable-expert-parallel") for own in flags.values())


def _shape(role: Role, spec: RoleSpec) -> str:
    idle = len(spec.devices or ()) - spec.fewest_ranks
    rest = f" ({count(idle, 'device')} unused)" if idle > 0 else ""
    return f"`tensor_parallel: {spec.tensor_parallel}` and `replicas: {spec.replicas}` for {role}{rest}"


def _nearest(topology: Topology, flags: Flags) -> Iterator[Topology]:
    """The same ranks in engines that are as large as can be, and then in smaller ones."""
    engine, ranks, largest = _without_flags(topology.engine), {}, {}
    for role, spec in topology.roles.items():
        sizes = {flag: vllm_number(flags[role].get(flag)) or 1 for flag in (_DATA, _PIPELINE, _CONTEXT)}
        sizes[_DATA] = max(sizes[_DATA], vllm_number(flags[role][_DATA_VARIABLE]) or 1)
        size = (spec.tensor_parallel or 1) * math.prod(sizes.values())
        ranks[role] = min(_MOST_RANKS, size * (spec.replicas or 1))
        # Data-parallel ranks that share no experts are replicas by another name.
        largest[role] = min(_LARGEST_ENGINE, size if _shares_experts(flags) else size // sizes[_DATA])
    for keeps_all_ranks in (True, False):
        for limit in range(max(largest.values()), 0, -1):
            roles = {}
            for role, spec in topology.roles.items():
                size = min(limit, largest[role])
                shape = {"tensor_parallel": size, "replicas": ranks[role] // size if keeps_all_ranks else 1}
                roles[str(role)] = _without_flags(spec).model_copy(update=shape)
            yield topology.model_copy(update={"engine": engine, **roles})


def _without_flags(section: EngineSpec | RoleSpec) -> EngineSpec | RoleSpec:
    def is_unplanned(key: str) -> bool:
        return any(flag.startswith(key) for flag in _UNPLANNED)

    args = {key: value for key, value in section.args.items() if not is_unplanned(key)}
    env = {name: text for name, text in section.env.items() if name != _DATA_VARIABLE}
    return section.model_copy(update={"args": args, "env": env})
