"""The sizes that a plan settles, and those that follow from the model alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pdctl.engine.model import Model
from pdctl.plan.advice import AdvisedError, set_flag, set_in_roles
from pdctl.plan.command.user_settings import DTYPE_BYTES
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.cache import CacheLayout
from pdctl.plan.platforms.cpu import CPU_BLOCK_SIZE
from pdctl.topology.schema import Role
from pdctl.units import GIB, MIB

# Python and torch in each process, apart from the model.
SERVICE_BYTES = 5 * GIB // 4  # an instance's API server and scheduler
WORKER_BYTES = 5 * GIB // 8
POOL_HEADER_BYTES = 16 * MIB  # on the tmpfs, beside each rank's pool
KV_STEP = 64 * MIB
VLLM_BLOCK_SIZE = 16
SHORTEST_CONTEXT = 2048  # an unset max-model-len is never capped below this
REQUEST_TOKENS = 4096  # a usual prompt with its answer


@dataclass(frozen=True)
class RoleShape:
    replicas: int
    tensor_parallel: int

    @property
    def ranks(self) -> int:
        return self.replicas * self.tensor_parallel


@dataclass(frozen=True)
class Footprint:
    """One rank's needs."""

    weights: int
    activations: int
    headroom: Mapping[str, int]  # by purpose: what some requests take, or what is only guessed
    cache: CacheLayout
    requests: int  # how many a default cache in host memory is for

    def least_kv(self, context: int) -> int:
        # Without any size, a CPU engine would claim most of its NUMA node.
        return self.cache.bytes_for(context) or KV_STEP

    def wanted_kv(self, context: int) -> int:
        if not self.cache.block_bytes:
            return KV_STEP
        usual = self.cache.bytes_for(min(context, REQUEST_TOKENS), self.requests, at_rest=True)
        return math.ceil(max(usual, self.cache.bytes_for(context, 2), 4 * KV_STEP) / KV_STEP) * KV_STEP


@dataclass(frozen=True)
class Sizes:
    dtype: str
    max_model_len: int
    shapes: Mapping[Role, RoleShape]
    kv_cache_bytes: Mapping[Role, int]  # for each rank; 0 leaves it to vLLM
    footprints: Mapping[Role, Footprint]
    staging_bytes: int = 0  # for each prefill rank, where the connector stages


def block_size(inputs: PlanInputs) -> int:
    """Before any state layer raises it."""
    if inputs.has_basic_latent_kernel:  # it takes no other
        return VLLM_BLOCK_SIZE
    if inputs.on_cpu:
        return inputs.user.block_size or CPU_BLOCK_SIZE
    return inputs.user.block_size or inputs.platform.block_size(inputs.model) or VLLM_BLOCK_SIZE


def weight_bytes(inputs: PlanInputs, dtype: str, tensor_parallel: int) -> int:
    """On one rank."""
    model, width = inputs.model, DTYPE_BYTES[dtype]
    if model.quantized_bytes or not inputs.user.common("quantization"):
        return model.weight_bytes(width) // tensor_parallel
    unquantized = model.embedding_parameters + sum(encoder.parameters for encoder in model.encoders)
    return (model.parameters + min(unquantized, model.parameters) * (width - 1)) // tensor_parallel


def checkpoint_bytes(model: Model) -> int:
    """The weights as they are stored. Reading them fills as much page cache."""
    return model.weight_bytes(DTYPE_BYTES.get(model.dtype, 2))


def longest_context(inputs: PlanInputs) -> int:
    """What the user asked for, or else all that the model and a step can take."""
    user, model = inputs.user, inputs.model
    stretched = user.anywhere("hf-overrides") or any(
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in env for env in (*user.env.values(), inputs.site.inherited_env)
    )
    if (user.max_model_len or 0) > model.max_positions and not (model.assumed or stretched):
        raise AdvisedError(
            f"max-model-len is {user.max_model_len:,}, but the model has {model.max_positions:,} positions",
            set_flag("max-model-len", model.max_positions),
        )
    return user.max_model_len or min(model.max_positions, inputs.whole_prompt_tokens or model.max_positions)


def accelerator_dtype(model: Model) -> str:
    """What vLLM will take for `auto`."""
    return "float16" if model.dtype == "float16" else "bfloat16"


def splits_into(model: Model, ranks: int) -> bool:
    """Whether the heads can be shared out. KV heads are copied where there are more ranks than heads."""
    kv_heads = max(1, model.kv_heads)
    return model.attention_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def parallel_sizes(inputs: PlanInputs) -> list[int]:
    """The tensor-parallel sizes that this model and platform allow, ascending."""
    # vLLM's all-reduce on CPUs has kernels for these sizes only.
    sizes = (1, 2, 3, 4, 8) if inputs.on_cpu else range(1, 65)
    return [size for size in sizes if splits_into(inputs.model, size)]


def check_parallel_sizes(inputs: PlanInputs) -> None:
    allowed, model = parallel_sizes(inputs), inputs.model
    for role, spec in inputs.topology.roles.items():
        if (size := spec.tensor_parallel) and size not in allowed and not model.assumed:
            cause = (
                "vLLM's CPU kernels don't support it"
                if splits_into(model, size)
                else f"{model.name} has {model.attention_heads} attention heads and {model.kv_heads} KV heads"
            )
            nearest = max(each for each in allowed if each < size)
            text = f"use one of {', '.join(map(str, allowed))}, such as `tensor_parallel: {nearest}`"
            wrong = [name for name, own in inputs.topology.roles.items() if own.tensor_parallel == size]
            raise AdvisedError(
                f"{role}.tensor_parallel can't be {size}: {cause}",
                set_in_roles(text, wrong, tensor_parallel=nearest),
            )
