"""What a role's speculative decoding adds to its model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pdctl.engine.config_keys import number
from pdctl.engine.model import Attention, Model, Reference
from pdctl.engine.model_config import guess_model
from pdctl.engine.settings import EngineSettings

_WITHOUT_MODEL = ("ngram", "suffix", "custom_class")
_LARGEST_GUESS = 4  # a draft is worth running only if its target is this many times as large


@dataclass(frozen=True)
class Speculation:
    tokens: int = 0
    draft: Model | None = None  # with weights of its own
    attention: tuple[Attention, ...] = ()  # the layers that it adds to the KV cache


def draft_of(settings: EngineSettings, target: str) -> Reference | None:
    config = _config(settings)
    name, revision = _draft_name(config, target), config.get("revision")
    return Reference("speculative-config", name, str(revision) if revision else None) if name else None


def drafts_itself(settings: EngineSettings, target: str) -> bool:
    """Whether the draft's weights are in the target's own files. vLLM gives it no `revision` of theirs."""
    config = _config(settings)
    is_inside = any(method in str(config.get("method")) for method in ("mtp", "dspark"))
    return is_inside and not (config.get("revision") or _draft_name(config, target))


def read_speculation(settings: EngineSettings, model: Model) -> Speculation:
    config = _config(settings)
    tokens, method = number(config, "num_speculative_tokens"), str(config.get("method"))
    if name := _draft_name(config, model.name):
        draft = next((each for each in model.drafts if each.name == name and not each.assumed), None)
        draft = draft or _guess_draft(name, method, model)
        return Speculation(tokens, draft, draft.attention_layers)
    if "mtp" in method:  # its weights are part of the checkpoint
        layers = model.prediction_layers or 1
        return Speculation(tokens, None, tuple(replace(a, layers=layers) for a in model.attention_layers[:1]))
    return Speculation(tokens)


def _config(settings: EngineSettings) -> dict[str, Any]:
    config = settings.get("speculative-config")
    return config if isinstance(config, dict) else {}


def _draft_name(config: Mapping[str, Any], target: str) -> str | None:
    name = str(config.get("model") or target)
    has_model = not any(str(config.get(key)).startswith(_WITHOUT_MODEL) for key in ("method", "model"))
    return name if has_model and name != target else None


def _guess_draft(name: str, method: str, target: Model) -> Model:
    if "eagle" in f"{method} {name}".lower():  # one layer like the target's, and the embeddings
        parameters = target.parameters // target.layers + target.embedding_parameters
        layer = Attention(1, target.kv_heads, target.head_size, latent_size=target.latent_size)
        return replace(guess_model(name), parameters=parameters, attention=(layer,))
    guess = guess_model(name)
    return replace(guess, parameters=min(guess.parameters, target.parameters // _LARGEST_GUESS), attention=())
