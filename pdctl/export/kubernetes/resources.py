"""How much each container asks for. Requests equal limits, and CPUs are whole, for Guaranteed QoS."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pdctl.errors import BadInputError
from pdctl.export.kubernetes.blueprint import Blueprint
from pdctl.export.kubernetes.text import Object, present, quantity
from pdctl.plan.command.instances import PRIVATE_COST
from pdctl.plan.command.result import EngineConfig
from pdctl.plan.inputs.model_sizes import checkpoint_bytes, on_one_rank
from pdctl.plan.memory.shm import LARGEST_QUEUE_BYTES, collective_bytes, touched_queue_bytes
from pdctl.plan.notes import Notes
from pdctl.topology.kubernetes import ContainerSpec
from pdctl.units import GIB, format_size

_MANY_CPUS, _FEW_CPUS = 16, 4  # for each rank
_SMALL_MODEL = 10**9  # parameters
_PROXY_BYTES, _BODY_COPIES = GIB // 4, 10
_SEGMENT_BYTES = 3 * GIB // 4  # in /dev/shm for each rank: UCX's and NCCL's segments, and large messages
# The planner estimates what is used. A limit kills, so it must leave room.
_HEADROOM = 1.25
_DEVICE_RUNTIME_BYTES = 8 * GIB  # for each rank: the vendor's libraries, and compiling


def engine_cpus(blueprint: Blueprint, role: EngineConfig) -> int:
    ids = blueprint.topology.roles[role.role].cpus
    is_heavy = blueprint.on_cpu and blueprint.model.parameters > _SMALL_MODEL
    usual = role.shape.engine_ranks * (_MANY_CPUS if is_heavy else _FEW_CPUS)
    cpus = _asked(blueprint, role).cpus or (
        max(role.shape.engine_ranks, len(ids) // role.shape.replicas) if ids else usual
    )
    if blueprint.on_cpu and cpus < role.shape.engine_ranks:
        raise BadInputError(
            f"kubernetes.{role.role}.cpus is {cpus}, and each of {role.shape.engine_ranks} ranks needs a CPU",
            f"Set it to {role.shape.engine_ranks} or more.",
        )
    return cpus


def engine_memory(blueprint: Blueprint, role: EngineConfig) -> int:
    extra = _SEGMENT_BYTES + (
        0 if blueprint.on_cpu else _DEVICE_RUNTIME_BYTES + _unsized_buffer(blueprint, role)
    )
    estimate = _HEADROOM * role.memory_bytes + role.shape.engine_ranks * extra
    estimate += _used_shm(blueprint, role) + _page_cache(blueprint)
    return _asked(blueprint, role).memory or math.ceil(estimate / GIB) * GIB


def _page_cache(blueprint: Blueprint) -> int:
    """On CPUs, vLLM counts the checkpoint that it has read as used when it checks that its KV cache fits."""
    return checkpoint_bytes(blueprint.model) if blueprint.on_cpu else 0


def _used_shm(blueprint: Blueprint, role: EngineConfig) -> int:
    on_cpu, shape = blueprint.on_cpu, role.shape
    return touched_queue_bytes(on_cpu, shape) + collective_bytes(on_cpu, shape, engine_cpus(blueprint, role))


def _unsized_buffer(blueprint: Blueprint, role: EngineConfig) -> int:
    """NIXL's host buffer is as large as the KV cache, which by default fills the card."""
    if role.kv_cache_bytes or not role.connector.has_host_buffer:
        return 0
    weights = on_one_rank(blueprint.model.weight_bytes(2), blueprint.model, role.shape)
    return max(blueprint.vendor.device_bytes - weights, blueprint.vendor.device_bytes // 4)


def _all_engines(blueprint: Blueprint) -> list[EngineConfig]:
    return [role for role in blueprint.config.roles.values() for _ in range(role.shape.replicas)]


def _least_shm(blueprint: Blueprint, engines: Sequence[EngineConfig]) -> int:
    used = sum(_used_shm(blueprint, role) for role in engines)
    return sum(role.pool_bytes for role in engines) + used + (LARGEST_QUEUE_BYTES if used else 0)


def shm_bytes(blueprint: Blueprint, engines: Sequence[EngineConfig]) -> int:
    """The size of /dev/shm in a pod with these engines."""
    segments = sum(role.shape.engine_ranks for role in engines) * _SEGMENT_BYTES
    needed = math.ceil((_least_shm(blueprint, engines) + segments) / GIB) * GIB
    given, pools = blueprint.spec.shm, sum(role.pool_bytes for role in engines)
    if given and given <= pools:
        raise BadInputError(
            f"kubernetes.shm is {format_size(given)}, and prefill's KV cache takes {format_size(pools)}",
            f"Set it to {quantity(needed)}, or remove it.",
        )
    return given or needed


def with_shared_cache(blueprint: Blueprint, notes: Notes) -> Blueprint:
    """With decode's KV cache in /dev/shm too, unless the topology makes that too small."""
    if not blueprint.config.can_share_decode_cache:
        return blueprint
    sharing = replace(blueprint, config=blueprint.config.with_shared_decode_cache())
    least = _least_shm(sharing, _all_engines(sharing))
    if blueprint.spec.shm and blueprint.spec.shm < least:
        notes.warn(
            f"kubernetes.shm has no room for decode's KV cache, so {PRIVATE_COST}: "
            f"set it to {quantity(math.ceil(least / GIB) * GIB)}, or remove it"
        )
        return blueprint
    return sharing


def _review_shm(blueprint: Blueprint, notes: Notes) -> None:
    engines = _all_engines(blueprint)
    pods = [[role] for role in engines] if blueprint.is_split else [engines]
    least = max(_least_shm(blueprint, pod) for pod in pods)
    if blueprint.spec.shm and blueprint.spec.shm < least:
        notes.warn(
            f"an engine may fail to start or restart: kubernetes.shm is under the {format_size(least)} "
            "that a pod needs with vLLM's message queues"
        )


def engine_resources(blueprint: Blueprint, role: EngineConfig, claim: str | None) -> Object:
    amounts = {"cpu": str(engine_cpus(blueprint, role)), "memory": quantity(engine_memory(blueprint, role))}
    if not blueprint.on_cpu and not claim:
        amounts[str(blueprint.spec.devices.resource or blueprint.vendor.resource)] = str(
            role.shape.engine_ranks
        )
    if blueprint.rdma:
        amounts[blueprint.rdma] = "1"
    return present({"requests": amounts, "limits": amounts, "claims": claim and [{"name": claim}]})


def proxy_resources(blueprint: Blueprint) -> Object:
    asked, settings = blueprint.spec.proxy, blueprint.topology.proxy
    needed = _PROXY_BYTES + _BODY_COPIES * max(settings.body_budget, settings.max_body)
    amounts = {"cpu": str(asked.cpus or 1), "memory": quantity(asked.memory or needed)}
    return {"requests": amounts, "limits": amounts}


def review_memory(blueprint: Blueprint, notes: Notes) -> None:
    _review_shm(blueprint, notes)
    for name, role in blueprint.config.roles.items():
        asked = _asked(blueprint, role).memory
        if asked and asked < (used := role.memory_bytes + _page_cache(blueprint)):
            notes.warn(f"kubernetes.{name}.memory is under the {format_size(used)} that it may use")
        width = 1 if role.settings.get("quantization") else 2
        weights = on_one_rank(blueprint.model.weight_bytes(width), blueprint.model, role.shape)
        if 0 < blueprint.vendor.device_bytes < weights:
            notes.warn(
                f"{name} puts {format_size(weights)} of weights on each device, and a usual card has "
                f"{format_size(blueprint.vendor.device_bytes)}: set a larger {name}.tensor_parallel"
            )
        if not asked and not blueprint.on_cpu and _unsized_buffer(blueprint, role):
            card = format_size(blueprint.vendor.device_bytes)
            notes.assume(
                f"{name}'s memory holds a copy of the KV cache of a {card} card; set {name}.kv_cache"
            )


def _asked(blueprint: Blueprint, role: EngineConfig) -> ContainerSpec:
    asked: ContainerSpec = getattr(blueprint.spec, role.role)
    return asked
