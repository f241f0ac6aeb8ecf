"""The flags and variables that a kind of model needs."""

import json
from collections.abc import Mapping

from pdctl.engine.settings import EngineSettings
from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.speculation_settings import has_own_runner
from pdctl.plan.memory.result import Sized
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.proxy.settings import API_KEY_VARIABLE
from pdctl.topology.schema import Role

_PREFIX_CACHE, _SEQUENCES = "enable-prefix-caching", "max-num-seqs"
_COMPILATION, _ROTARY = "compilation-config", "rotary_embedding"
_EXPERT_WORKER = "pdctl_connector.expert_worker.ExpertWorker"
_STATE_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"
_SMALL_CARD_SEQUENCES, _LARGE_CARD_SEQUENCES = 256, 1024  # vLLM's defaults


def model_args(sized: Sized, role: Role, notes: Notes) -> list[Default]:
    private = _private_embeddings(sized.candidate.inputs)
    speculation = speculation_args(sized.candidate.inputs, role)
    return [*_sequence_limit(sized, role, notes), *_expert_worker(sized, role, notes), *private, *speculation]


def speculation_args(inputs: Inputs, role: Role) -> list[Default]:
    own = inputs.user.settings[role]
    if not (own.get("speculative-config") and has_own_runner(inputs, own)):
        return []
    return [
        Default(
            "worker-extension-cls",
            "pdctl_connector.speculation.Speculation",
            "drafts are checked by the plain sampler, since vLLM's own check can change answers on CPUs",
        ),
        Default(
            "middleware",
            "pdctl_connector.any_sampling.AllowAnySampling",
            "else vLLM refuses requests with min_p or logit_bias",
        ),
    ]


def with_model_fixes(settings: EngineSettings, candidate: Candidate, notes: Notes) -> EngineSettings:
    """Without these vLLM crashes or answers wrongly, so a topology can't turn them off."""
    if fault := candidate.prefix_cache_fault:
        if settings.get(_PREFIX_CACHE):
            notes.warn(f"`{_PREFIX_CACHE}` is turned off, since with it {fault}")
        notes.choose(_PREFIX_CACHE, "off", f"with it, {fault}")
        settings = settings.with_flags({_PREFIX_CACHE: False})
    return _without_rotary_kernel(settings, candidate.inputs, notes)


def model_env(inputs: Inputs, connector: KvConnector, own: Mapping[str, str]) -> list[Default]:
    if not (inputs.model.has_state_layers and connector.uses_nixl):
        return []
    if own.get(_STATE_LAYOUT, "DS") != "DS":
        raise BadInputError(f"NIXL does not start with {_STATE_LAYOUT}={own[_STATE_LAYOUT]}", "Remove it.")
    return [Default(_STATE_LAYOUT, "DS", "NIXL reads a layer's state in this layout only")]


def _private_embeddings(inputs: Inputs) -> list[Default]:
    has_cache = inputs.is_pooling and inputs.model.attention_layers
    may_have_keys = (
        inputs.topology.proxy.api_key_file
        or "\n" in inputs.site.inherited_env.get(API_KEY_VARIABLE, "").strip()
        or inputs.host is None  # a pod's proxy takes its keys from a Secret
        or inputs.site.role  # the proxy runs elsewhere
    )
    if not (has_cache and may_have_keys) or supports(inputs.engine.version, Feature.SALTED_COHERE_ROUTE):
        return []
    return [
        Default(_PREFIX_CACHE, False, "this vLLM's /v2/embed takes no salt, so keys would share the cache")
    ]


def _expert_worker(sized: Sized, role: Role, notes: Notes) -> list[Default]:
    if not sized.candidate.shares_experts_on_cpus(role):
        return []
    reason = "vLLM's CPU code lacks the collectives that bring data-parallel ranks' tokens to the experts"
    if sized.candidate.settings[role].get("worker-cls"):
        notes.warn(f"{reason}, so {role}'s `worker-cls` must extend {_EXPERT_WORKER}")
    return [Default("worker-cls", _EXPERT_WORKER, reason)]


def _without_rotary_kernel(settings: EngineSettings, inputs: Inputs, notes: Notes) -> EngineSettings:
    """The kernel takes a head's stride for a token's, and so gives wrong answers, split or not."""
    model = inputs.model
    # These give it a dimension for the heads. LFM2 is the family with short convolutions.
    has_head_axis = model.latent_size or (model.state and model.state.kind == "short convolution")
    if not (inputs.on_cpu and has_head_axis):
        return settings
    given = settings.get(_COMPILATION) or {}
    if not isinstance(given, Mapping):
        raise BadInputError(f"`{_COMPILATION}` can't be {given!r}", "Write it as a mapping.")
    config = dict(given)
    lists = filter(None, (config.pop("custom_ops", None), config.pop("custom_ops+", None)))
    ops = [op for each in lists for op in (each if isinstance(each, list) else str(each).split(","))]
    config["custom_ops"] = [*(op for op in ops if op not in (f"+{_ROTARY}", f"-{_ROTARY}")), f"-{_ROTARY}"]
    reason = "vLLM's CPU kernel for rotary embeddings misreads this model's attention heads"
    notes.choose(_COMPILATION, json.dumps({"custom_ops": config["custom_ops"]}), reason)
    return settings.with_flags({_COMPILATION: config})


def _sequence_limit(sized: Sized, role: Role, notes: Notes) -> list[Default]:
    """With CUDA graphs, vLLM does not start unless each sequence has a block for its state."""
    inputs, args = sized.candidate.inputs, sized.candidate.settings[role]
    cache, size = sized.footprints[role].cache, sized.kv_cache_bytes[role]
    if not (cache.state_blocks and size and inputs.platform.captures_graphs) or args.get("enforce-eager"):
        return []
    blocks = size // cache.block_bytes
    held = max(1, blocks // cache.blocks_for(1))
    if (given := args.get(_SEQUENCES)) and given > blocks:
        notes.warn(
            f"{role} may not start: its cache has about {blocks:,} blocks, and vLLM wants one for each of "
            f"{given:,} sequences; set `{_SEQUENCES}: {held}`"
        )
    if blocks > 2 * (_SMALL_CARD_SEQUENCES if role == "decode" else _LARGE_CARD_SEQUENCES):
        return []
    reason = "vLLM does not start with more sequences than its cache has states for"
    budget = args.get("max-num-batched-tokens") or held
    return [Default(_SEQUENCES, min(held, budget, _SMALL_CARD_SEQUENCES), reason)]
