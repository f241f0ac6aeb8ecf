"""Which roles speculate, and with which settings."""

from collections.abc import Mapping
from typing import Any

from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.engine.versions import Feature, has_known_insides, supports
from pdctl.errors import BadInputError
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role

FLAG = "speculative-config"
_TOKENS = 8
_UNSAFE = (
    "without Triton, vLLM's own check of drafts on CPUs can change answers, and pdctl's needs vLLM 0.32 or "
    "0.33, its V1 runner, and `worker-extension-cls` unset"
)


def with_speculation(inputs: Inputs) -> Mapping[Role, EngineSettings]:
    settings, notes = dict(inputs.user.settings), inputs.notes
    role: Role = "unified" if "unified" in settings else "decode"
    if _wants_ngrams(inputs, role):
        settings[role] = _with_config(settings[role], {"method": "ngram"})
    own, config = settings[role], settings[role].get(FLAG)
    if not (config and isinstance(config, Mapping)):
        return settings
    is_extended = has_own_runner(inputs, own)
    if (config.get("method") or config.get("model")) in ("ngram", "[ngram]"):
        config = _ngram_config(config, is_extended)
        settings[role] = _with_config(own, config)
        reason = f"{role} drafts up to {config['num_speculative_tokens']} tokens where an answer repeats text"
        notes.choose("speculation", "n-grams", reason)
    if _may_sample_wrongly(inputs, own):
        notes.warn(_UNSAFE)
    if not is_extended or own.get("middleware"):
        notes.warn(f"{role} speculates, so vLLM will refuse requests with `min_p` or `logit_bias`")
    if role == "decode" and inputs.on_cpu and not inputs.model.has_state_layers:  # drafts widen a state
        settings["prefill"] = _for_prefill(settings["prefill"], settings[role], notes)
    return settings


def has_own_runner(inputs: Inputs, settings: EngineSettings) -> bool:
    """Whether connector/speculation.py fits such an engine. It extends vLLM's V1 runner for CPUs."""
    version = inputs.engine.version
    has_v1 = inputs.on_cpu and has_known_insides(version) and supports(version, Feature.MODEL_RUNNER_CHOICE)
    is_v2 = settings.env.get("VLLM_USE_V2_MODEL_RUNNER", "0") != "0" or settings.get("watermark-config")
    return has_v1 and not (is_v2 or settings.get("worker-extension-cls"))


def _may_sample_wrongly(inputs: Inputs, own: EngineSettings) -> bool:
    has_triton = inputs.arch == "x86_64" and supports(inputs.engine.version, Feature.NEEDS_TRITON_CPU)
    return inputs.on_cpu and not (has_triton or has_own_runner(inputs, own))


def _wants_ngrams(inputs: Inputs, role: Role) -> bool:
    wanted, own = inputs.topology.speculation, inputs.user.settings[role]
    if inputs.user.speculates:
        if wanted is False:
            raise BadInputError(f"`speculation` is false, but `{FLAG}` is set", "Remove one of the two.")
        return False
    if wanted and (obstacle := _obstacle(inputs, own)):
        raise BadInputError(f"`speculation` can't be used, since {obstacle}", "Remove it.")
    return bool(wanted)


def _obstacle(inputs: Inputs, own: EngineSettings) -> str | None:
    model = inputs.model
    obstacles = {
        "this model generates no text": inputs.is_pooling,
        _UNSAFE: _may_sample_wrongly(inputs, own),
        "a state layer can't take back a wrong draft without a state for each token": model.has_state_layers,
        "vLLM does not speculate for an encoder-decoder": model.is_encoder_decoder,
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def _ngram_config(given: Mapping[str, Any], is_extended: bool) -> dict[str, Any]:
    ours: dict[str, Any] = {"method": "ngram", "num_speculative_tokens": _TOKENS if is_extended else 4}
    if is_extended:
        # Each stream uses up some of the arithmetic that a step has to spare while it reads the weights.
        # With this key, vLLM also stops padding a new stream's first step with drafts that must miss.
        most = given.get("num_speculative_tokens", _TOKENS)
        by_streams = [[1, 4, most], [5, 8, 4], [9, 16, 2], [17, 32, 1], [33, 33, 0]]  # the last holds on
        ours["num_speculative_tokens_per_batch_size"] = by_streams
        if "prompt_lookup_min" not in given and "prompt_lookup_max" not in given:
            ours |= {"prompt_lookup_min": 4, "prompt_lookup_max": 32}
    return {**ours, **given}


def _for_prefill(prefill: EngineSettings, decode: EngineSettings, notes: Notes) -> EngineSettings:
    """Prefill generates nothing, so it needs a draft only for the prompt's KV in the draft's own layers."""
    if not (prefill.meaning(FLAG) or decode.meaning(FLAG)):
        return prefill.without(FLAG, *SETTINGS[FLAG].parts)
    if prefill.get(FLAG):
        return prefill
    notes.choose(f"prefill's {FLAG}", "decode's", "the draft needs the prompt's KV in its own layers")
    return _with_config(prefill, decode.get(FLAG))


def _with_config(settings: EngineSettings, config: Mapping[str, Any]) -> EngineSettings:
    return settings.without(*SETTINGS[FLAG].parts).with_flags({FLAG: dict(config)})
