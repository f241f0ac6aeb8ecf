"""The sizes that follow from the model alone."""

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.engine.model import Model
from pdctl.plan.advice import AdvisedError, set_in_roles
from pdctl.plan.inputs.adapter_slots import slot_parameters
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.shape import RoleShape


def weight_bytes(inputs: Inputs, dtype: str, shape: RoleShape) -> int:
    """On one rank."""
    model, width = inputs.model, DTYPE_BYTES[dtype]
    weights = model.weight_bytes(width)
    if inputs.user.common("quantization") and not model.quantized_bytes:
        unquantized = model.embedding_parameters + sum(encoder.parameters for encoder in model.encoders)
        weights = model.parameters + min(unquantized, model.parameters) * (width - 1)
    return on_one_rank(weights, model, shape) + slot_parameters(inputs) * width // shape.tensor_parallel


def on_one_rank(weights: int, model: Model, shape: RoleShape) -> int:
    """Data-parallel ranks share the experts out, even without expert parallelism, and copy the rest."""
    experts = int(weights * model.expert_share)
    return (weights - experts + experts // shape.data_parallel) // shape.tensor_parallel


def checkpoint_bytes(model: Model) -> int:
    """The weights as they are stored. Reading them fills as much page cache."""
    return model.weight_bytes(DTYPE_BYTES.get(model.dtype, 2))


def accelerator_dtype(model: Model) -> str:
    """What vLLM will take for `auto`."""
    return "float16" if model.dtype == "float16" else "bfloat16"


def splits_into(model: Model, ranks: int) -> bool:
    """Whether the heads can be shared out. KV heads are copied where there are more ranks than heads."""
    kv_heads = max(1, model.kv_heads)
    return model.attention_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def parallel_sizes(inputs: Inputs) -> list[int]:
    """The tensor-parallel sizes that this model and platform allow, ascending."""
    # vLLM's all-reduce on CPUs has kernels for these sizes only.
    sizes = (1, 2, 3, 4, 8) if inputs.on_cpu else range(1, 65)
    return [size for size in sizes if splits_into(inputs.model, size)]


def check_parallel_sizes(inputs: Inputs) -> None:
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
