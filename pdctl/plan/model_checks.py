"""What the config and the engine tell, before any start, about whether a model can run."""

from collections.abc import Mapping
from typing import Any

from pdctl.engine.support import check_support, missing_package_error
from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.advice import AdvisedError, set_flag, use_unified
from pdctl.plan.command.user_settings import token_count
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Topology

_CPU_LATENT_SIZE = 576
_OTHER_CODE = ("hf-overrides", "hf-config-path", "model-impl", "VLLM_PLUGINS", "PYTHONPATH")


def check_model(inputs: PlanInputs, notes: Notes) -> None:
    _check_engine(inputs, notes)
    if inputs.on_cpu:
        _check_cpu_kernels(inputs, notes)
    model = inputs.model
    if inputs.topology.unified is None and (inputs.is_pooling or model.is_encoder_decoder):
        cause = (
            "it gives embeddings or scores, and so has no decode phase"
            if inputs.is_pooling
            else "vLLM's connectors take no encoder-decoder"
        )
        raise AdvisedError(f"{model.name} can't be split: {cause}", use_unified(inputs.topology))
    if inputs.is_pooling:
        notes.choose("task", "pooling", "the model gives embeddings or scores, and generates no text")


def _check_engine(inputs: PlanInputs, notes: Notes) -> None:
    try:
        if doubt := check_support(inputs.model, inputs.engine):
            notes.warn(doubt)
    except BadInputError as error:
        if not may_load_other_code(inputs.topology):
            raise
        notes.warn(f"{error.message}, so it runs only if the topology's settings bring other code")
    # As with a wrong build, the rest of the plan is still worth seeing.
    if missing := missing_package_error(inputs.model, inputs.engine):
        notes.warn(f"{missing.message}. {missing.fix.rstrip('.')}")


def _check_cpu_kernels(inputs: PlanInputs, notes: Notes) -> None:
    model, dtype = inputs.model, inputs.user.dtype
    if model.state and model.state.kind == "gated delta net" and dtype not in (None, "bfloat16"):
        if dtype != "float16" or not supports(inputs.engine.version, Feature.FLOAT16_DELTA_NET):
            raise AdvisedError(
                f"{model.name} has gated delta nets, which vLLM's CPU code can't run in {dtype}",
                set_flag("dtype", "bfloat16"),
            )
        notes.warn("on CPUs, gated delta nets run in float16 only with triton-cpu; bfloat16 needs nothing")
    is_masked = supports(inputs.engine.version, Feature.CPU_LORA_MASK)
    if not is_masked and any(map(_fills_last_lora_slot, inputs.user.args.values())):
        notes.warn(
            f"on CPUs, vLLM before {Feature.CPU_LORA_MASK.first} can apply the adapter in its last slot to "
            "requests for the base model: keep `max-loras` above the number of adapters that an engine "
            "ever loads, or upgrade vLLM"
        )
    if model.has_sparse_attention:
        notes.warn("vLLM's CPU code refuses sparse attention, apart from DeepSeek-V4's on AMX: use a GPU")
    elif model.latent_size not in (None, _CPU_LATENT_SIZE):
        notes.warn(
            f"vLLM's CPU kernels take latent attention of size {_CPU_LATENT_SIZE} only, "
            f"and this model's is {model.latent_size}"
        )


def _fills_last_lora_slot(args: Mapping[str, Any]) -> bool:
    modules = args.get("lora-modules")
    adapters = len(modules) if isinstance(modules, list | tuple) else 1
    return bool(args.get("enable-lora")) and (token_count(args, "max-loras") or 1) <= max(adapters, 1)


def may_load_other_code(topology: Topology) -> bool:
    """Whether vLLM may run something else than its own code for the config's architecture."""
    names = {*topology.engine.args, *topology.engine.env}
    for spec in topology.roles.values():
        names |= {*spec.args, *spec.env}
    return any(name.partition(".")[0] in _OTHER_CODE for name in names)
