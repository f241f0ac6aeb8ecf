"""How much each container asks for. Requests equal limits, and CPUs are whole, for Guaranteed QoS."""

import math
from collections.abc import Sequence

from pdctl.errors import BadInputError
from pdctl.export.kubernetes.blueprint import Blueprint
from pdctl.export.kubernetes.text import Object, present, quantity
from pdctl.plan.command.recipe import RoleRecipe
from pdctl.plan.memory.sizes import POOL_HEADER_BYTES
from pdctl.plan.notes import Notes
from pdctl.topology.kubernetes import ContainerSpec
from pdctl.units import GIB, format_size

_MANY_CPUS, _FEW_CPUS = 16, 4  # for each rank
_SMALL_MODEL = 10**9  # parameters
_PROXY_BYTES = GIB
_QUEUE_BYTES = GIB  # in /dev/shm for each rank: vLLM's message queues, and UCX's and NCCL's segments
# The recipe estimates what is used. A limit kills, so it must leave room.
_HEADROOM = 1.25
_DEVICE_RUNTIME_BYTES = 8 * GIB  # for each rank: the vendor's libraries, and compiling


def engine_cpus(blueprint: Blueprint, role: RoleRecipe) -> int:
    ids = blueprint.topology.roles[role.role].cpus
    is_heavy = blueprint.on_cpu and blueprint.model.parameters > _SMALL_MODEL
    usual = role.tensor_parallel * (_MANY_CPUS if is_heavy else _FEW_CPUS)
    cpus = _asked(blueprint, role).cpus or (
        max(role.tensor_parallel, len(ids) // role.replicas) if ids else usual
    )
    if blueprint.on_cpu and cpus < role.tensor_parallel:
        raise BadInputError(
            f"kubernetes.{role.role}.cpus is {cpus}, and each of {role.tensor_parallel} ranks needs a CPU",
            f"Set it to {role.tensor_parallel} or more.",
        )
    return cpus


def engine_memory(blueprint: Blueprint, role: RoleRecipe) -> int:
    extra = _QUEUE_BYTES + (
        0 if blueprint.on_cpu else _DEVICE_RUNTIME_BYTES + _unsized_buffer(blueprint, role)
    )
    estimate = _HEADROOM * role.memory_bytes + role.tensor_parallel * extra
    return _asked(blueprint, role).memory or math.ceil(estimate / GIB) * GIB


def _unsized_buffer(blueprint: Blueprint, role: RoleRecipe) -> int:
    """NIXL's host buffer is as large as the KV cache, which by default fills the card."""
    if role.kv_cache_bytes or not role.link.has_host_buffer:
        return 0
    weights = blueprint.model.weight_bytes(2) // role.tensor_parallel
    return max(blueprint.vendor.device_bytes - weights, blueprint.vendor.device_bytes // 4)


def shm_bytes(blueprint: Blueprint, engines: Sequence[RoleRecipe]) -> int:
    pools = 0
    if blueprint.recipe.transfer.connector == "tmpfs":
        prefills = (role for role in engines if role.role == "prefill")
        pools = sum(role.tensor_parallel * (role.kv_cache_bytes + POOL_HEADER_BYTES) for role in prefills)
    needed = pools + sum(role.tensor_parallel for role in engines) * _QUEUE_BYTES
    if blueprint.spec.shm and blueprint.spec.shm <= pools:
        raise BadInputError(
            f"kubernetes.shm is {format_size(blueprint.spec.shm)}, and prefill's KV cache takes "
            f"{format_size(pools)}",
            f"Set it to {quantity(needed)}, or remove it.",
        )
    return blueprint.spec.shm or needed


def engine_resources(blueprint: Blueprint, role: RoleRecipe, claim: str | None) -> Object:
    amounts = {"cpu": str(engine_cpus(blueprint, role)), "memory": quantity(engine_memory(blueprint, role))}
    if not blueprint.on_cpu and not claim:
        amounts[str(blueprint.spec.devices.resource or blueprint.vendor.resource)] = str(role.tensor_parallel)
    if blueprint.rdma:
        amounts[blueprint.rdma] = "1"
    return present({"requests": amounts, "limits": amounts, "claims": claim and [{"name": claim}]})


def proxy_resources(blueprint: Blueprint) -> Object:
    asked = blueprint.spec.proxy
    amounts = {"cpu": str(asked.cpus or 1), "memory": quantity(asked.memory or _PROXY_BYTES)}
    return {"requests": amounts, "limits": amounts}


def review_memory(blueprint: Blueprint, notes: Notes) -> None:
    for name, role in blueprint.recipe.roles.items():
        asked = _asked(blueprint, role).memory
        if asked and asked < role.memory_bytes:
            notes.warn(
                f"kubernetes.{name}.memory is under the {format_size(role.memory_bytes)} that it may use"
            )
        width = 1 if role.args.get("quantization") else 2
        weights = blueprint.model.weight_bytes(width) // role.tensor_parallel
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


def _asked(blueprint: Blueprint, role: RoleRecipe) -> ContainerSpec:
    asked: ContainerSpec = getattr(blueprint.spec, role.role)
    return asked
