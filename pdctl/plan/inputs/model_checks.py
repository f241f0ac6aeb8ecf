"""What the config and the engine tell, before any start, about whether a model can run."""

from pdctl.engine.support import check_support, missing_package_error
from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.advice import AdvisedError, set_flag, use_unified
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Topology

_CPU_LATENT_SIZE = 576
_EXPERTS = "enable-expert-parallel"
_RUST_MEDIA = ("Glm5NextForConditionalGeneration",)
_OTHER_CODE = ("hf-overrides", "hf-config-path", "model-impl", "VLLM_PLUGINS", "PYTHONPATH")


def check_model(inputs: Inputs) -> None:
    notes = inputs.notes
    _check_engine(inputs, notes)
    _check_front_end(inputs)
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
    if inputs.user.anywhere(_EXPERTS) and not (model.expert_width or model.expert_share or model.assumed):
        notes.warn(f"pdctl finds no experts in {model.name}, and without any vLLM stops at `{_EXPERTS}`")
    if inputs.is_pooling:
        notes.choose("task", "pooling", "the model gives embeddings or scores, and generates no text")


def _check_engine(inputs: Inputs, notes: Notes) -> None:
    try:
        if warning := check_support(inputs.model, inputs.engine):
            notes.warn(warning)
    except BadInputError as error:
        if not may_load_other_code(inputs.topology):
            raise
        notes.warn(f"{error.message}, so it runs only if the topology's settings bring other code")
    # As with a wrong build, the rest of the plan is still worth seeing.
    if missing := missing_package_error(inputs.model, inputs.engine):
        notes.warn(f"{missing.message}. {missing.fix.rstrip('.')}")


def _check_cpu_kernels(inputs: Inputs, notes: Notes) -> None:
    model, dtype = inputs.model, inputs.user.dtype
    if model.state and model.state.kind == "gated delta net" and dtype not in (None, "bfloat16"):
        if dtype != "float16" or not supports(inputs.engine.version, Feature.FLOAT16_DELTA_NET):
            raise AdvisedError(
                f"{model.name} has gated delta nets, which vLLM's CPU code can't run in {dtype}",
                set_flag("dtype", "bfloat16"),
            )
        notes.warn("on CPUs, gated delta nets run in float16 only with triton-cpu; bfloat16 needs nothing")
    if model.has_sparse_attention:
        notes.warn("vLLM's CPU code refuses sparse attention, apart from DeepSeek-V4's on AMX: use a GPU")
    elif model.latent_size not in (None, _CPU_LATENT_SIZE):
        notes.warn(
            f"vLLM's CPU kernels take latent attention of size {_CPU_LATENT_SIZE} only, "
            f"and this model's is {model.latent_size}"
        )


def _check_front_end(inputs: Inputs) -> None:
    model = inputs.model
    needs_rust = supports(inputs.engine.version, Feature.RUST_MEDIA) and model.architecture in _RUST_MEDIA
    if needs_rust and not any(map(inputs.user.anywhere, ("language-model-only", "limit-mm-per-prompt"))):
        raise AdvisedError(
            f"only vLLM's Rust front end reads media for {model.name}, and pdctl runs the Python one",
            set_flag("language-model-only", True),
        )


def check_context(inputs: Inputs) -> None:
    user, model = inputs.user, inputs.model
    longer = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    stretched = user.anywhere("hf-overrides") or user.anywhere(longer) or longer in inputs.site.inherited_env
    if (user.max_model_len or 0) > model.max_positions and not (model.assumed or stretched):
        raise AdvisedError(
            f"max-model-len is {user.max_model_len:,}, but the model has {model.max_positions:,} positions",
            set_flag("max-model-len", model.max_positions),
        )


def may_load_other_code(topology: Topology) -> bool:
    """Whether vLLM may run something else than its own code for the config's architecture."""
    return any(name in _OTHER_CODE for role in topology.roles for name in topology.settings(role))
