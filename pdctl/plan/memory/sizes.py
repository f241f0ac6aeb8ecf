"""How much memory an engine needs, worked out from the model's config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pdctl.engine.model import Model
from pdctl.errors import BadInputError
from pdctl.plan.command.user_settings import DTYPE_BYTES
from pdctl.plan.inputs import PlanInputs
from pdctl.topology.schema import Role
from pdctl.units import GIB, MIB

# Python and torch in each process, apart from the model.
SERVICE_BYTES = 5 * GIB // 4  # an instance's API server and scheduler
WORKER_BYTES = 5 * GIB // 8
POOL_HEADER_BYTES = 16 * MIB  # on the tmpfs, beside each rank's pool
KV_STEP = 64 * MIB
VLLM_BLOCK_SIZE = 16
SHORTEST_CONTEXT = 2048  # an unset max-model-len is never capped below this
_LIVE_ACTIVATIONS = 12  # hidden-sized vectors for each token of a step, most of them in the MLP


@dataclass(frozen=True)
class RoleShape:
    replicas: int
    tensor_parallel: int

    @property
    def ranks(self) -> int:
        return self.replicas * self.tensor_parallel


@dataclass(frozen=True)
class Sizes:
    dtype: str
    max_model_len: int
    shapes: Mapping[Role, RoleShape]
    kv_cache_bytes: Mapping[Role, int]  # for each rank; 0 leaves it to vLLM


@dataclass(frozen=True)
class Footprint:
    """One rank's needs."""

    weights: int
    activations: int
    token_bytes: int
    block_size: int

    def kv_for(self, tokens: int) -> int:
        # vLLM keeps one block for itself.
        return (math.ceil(tokens / self.block_size) + 1) * self.block_size * self.token_bytes

    def tokens_in(self, kv_bytes: int) -> int:
        return max(0, kv_bytes // (self.block_size * self.token_bytes) - 1) * self.block_size

    def wanted_kv(self, context: int) -> int:
        """Twice the weights: quick to start for a small model, and many streams' worth for a large one."""
        wanted = max(2 * self.weights, self.kv_for(2 * context), 4 * KV_STEP)
        return round(wanted / KV_STEP) * KV_STEP


def block_size(inputs: PlanInputs) -> int:
    return inputs.user.block_size or inputs.platform.block_size(inputs.model) or VLLM_BLOCK_SIZE


def footprint(inputs: PlanInputs, dtype: str, tensor_parallel: int) -> Footprint:
    model, width = inputs.model, DTYPE_BYTES[dtype]
    kv_width = 1 if str(inputs.user.common("kv-cache-dtype")).startswith(("fp8", "int8")) else width
    weight_width = 1 if inputs.user.common("quantization") else width
    hidden = model.hidden_size or model.attention_heads * model.head_size
    step_tokens = max(inputs.platform.prefill_tokens, inputs.whole_prompt_tokens or 0)
    return Footprint(
        weights=model.weight_bytes(weight_width) // tensor_parallel,
        activations=step_tokens * hidden * width * _LIVE_ACTIVATIONS,
        token_bytes=max(1, model.kv_bytes_per_token(kv_width, tensor_parallel)),
        block_size=block_size(inputs),
    )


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
        raise BadInputError(
            f"max-model-len is {user.max_model_len:,}, but the model has {model.max_positions:,} positions",
            f"Use `max-model-len: {model.max_positions}`, or leave it out.",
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
            raise BadInputError(
                f"{role}.tensor_parallel can't be {size}: {cause}",
                f"Use one of {', '.join(map(str, allowed))}, or `replicas`.",
            )
