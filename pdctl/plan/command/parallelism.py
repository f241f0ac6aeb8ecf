"""vLLM's kinds of parallelism that pdctl does not plan."""

from pdctl.errors import BadInputError
from pdctl.plan.command.user_settings import role_flags
from pdctl.topology.limits import ONE_HOST, own_engines
from pdctl.topology.schema import Topology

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


def refuse_parallelism(topology: Topology, platform: str) -> None:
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
    raise BadInputError(
        f"the topology has {given}, but {facts}",
        f"Use `replicas` and `tensor_parallel`. "
        f"To keep this layout, {own_engines(topology.roles, platform)}.",
    )
