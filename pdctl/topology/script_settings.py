"""Flags and variables of a launch script that mean the same as a topology key, and so become that key.

One that contradicts its key, or can't be read, stays where it is, and the planner refuses it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError

from pdctl.engine.flag_values import vllm_number
from pdctl.engine.settings import full_name
from pdctl.topology.schema import Topology
from pdctl.topology.section import Section
from pdctl.units import GIB

_DEVICE_MASKS = {
    "CUDA_VISIBLE_DEVICES": ("auto", "cuda", "rocm"),
    "HIP_VISIBLE_DEVICES": ("auto", "rocm"),
    "ZE_AFFINITY_MASK": ("auto", "xpu"),
    "ASCEND_RT_VISIBLE_DEVICES": ("auto", "ascend"),
}


class _Equivalent(NamedTuple):
    kind: str  # args or env
    name: str
    key: str
    convert: Callable[[Any], Any] = str
    may_be_shared: bool = True  # under `engine`, it means the same for each of two roles


def adopt_script_settings(topology: Topology, platform: str | None = None) -> Topology:
    """`platform` is the one that `auto` came to, once that is known."""
    for equivalent in _equivalents(platform or topology.platform):
        topology = _into_roles(topology, equivalent)
    return _with_ucx_transports(topology)


def _equivalents(platform: str) -> Iterator[_Equivalent]:
    yield _Equivalent("args", "tensor-parallel-size", "tensor_parallel")
    yield _Equivalent("args", "data-parallel-size", "data_parallel")
    yield _Equivalent("env", "VLLM_DP_SIZE", "data_parallel")
    yield _Equivalent("args", "kv-cache-memory-bytes", "kv_cache", lambda value: vllm_number(value) or 0)
    if platform == "cpu":
        yield _Equivalent("env", "VLLM_CPU_KVCACHE_SPACE", "kv_cache", lambda n: (vllm_number(n) or 0) * GIB)
    for mask, platforms in _DEVICE_MASKS.items():
        if platform in platforms:
            yield _Equivalent("env", mask, "devices", may_be_shared=False)


def _into_roles(topology: Topology, equivalent: _Equivalent) -> Topology:
    kind, name, key = equivalent[:3]
    shared = _given(topology.engine, kind).get(name)
    if shared is not None and len(topology.roles) > 1 and not equivalent.may_be_shared:
        return topology
    roles = {}
    for role, spec in topology.roles.items():
        if (value := _given(spec, kind).get(name, shared)) is not None:
            if not (changed := _with_key(spec, key, equivalent.convert(value))):
                return topology
            roles[str(role)] = _without(changed, kind, name)
    return topology.model_copy(update={**roles, "engine": _without(topology.engine, kind, name)})


def _with_ucx_transports(topology: Topology) -> Topology:
    name, engine = "UCX_TLS", topology.engine
    first, *others = {spec.env.get(name, engine.env.get(name)) for spec in topology.roles.values()}
    if others or not first or not (transfer := _with_key(topology.transfer, "ucx_tls", first)):
        return topology
    roles = {
        str(role): _without(spec, "env", name) for role, spec in topology.roles.items() if name in spec.env
    }
    return topology.model_copy(
        update={**roles, "engine": _without(engine, "env", name), "transfer": transfer}
    )


def _with_key(section: Section, key: str, value: Any) -> Section | None:
    """None if the section can't take the value, or already has another."""
    given = {name: getattr(section, name) for name in section.model_fields_set}
    try:
        changed = section.model_validate({**given, key: value})
    except ValidationError:
        return None
    return changed if getattr(section, key) in (None, "auto", getattr(changed, key)) else None


def _given(section: Section, kind: str) -> dict[str, Any]:
    return {full_name(key): value for key, value in getattr(section, kind).items()}


def _without(section: Section, kind: str, name: str) -> Section:
    given = getattr(section, kind)
    kept = {key: value for key, value in given.items() if full_name(key) != name}
    return section if kept == given else section.model_copy(update={kind: kept})
