"""The LoRA adapters in an engine's command. They are the one part of it that can change while it runs."""

import json
from dataclasses import dataclass, replace

from pdctl.engine.flag_values import as_word
from pdctl.plan.result import Instance

FLAG = "lora-modules"
_RUNTIME_UPDATES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


@dataclass(frozen=True, order=True)
class Adapter:
    name: str
    path: str
    is_3d: bool = False  # how a mixture of experts' weights are laid out


def adapters_of(instance: Instance) -> frozenset[Adapter]:
    given = instance.settings.get(FLAG)
    return frozenset(
        _read(as_word(each)) for each in (given if isinstance(given, list | tuple) else [given]) if each
    )


def with_runtime_updates(instance: Instance) -> Instance:
    """Only for `up`, whose engines listen on loopback: whoever reaches these routes can load any weights."""
    if not instance.settings.get("enable-lora") or _RUNTIME_UPDATES in instance.settings:
        return instance
    return replace(instance, settings=instance.settings.with_env({_RUNTIME_UPDATES: "1"}))


def can_become(running: Instance, wanted: Instance) -> bool:
    """Whether loading and unloading adapters is all that it takes."""
    is_allowed = with_runtime_updates(running).env.get(_RUNTIME_UPDATES, "").strip().lower() in ("1", "true")
    one, other = (replace(each, settings=each.settings.without(FLAG)) for each in (running, wanted))
    return is_allowed and one == other


def _read(word: str) -> Adapter:
    """As vLLM does. What it can't read gets no path, which an engine then refuses."""
    if "=" in word and "," not in word:
        name, _, path = word.partition("=")
        return Adapter(name, path)
    try:
        fields = json.loads(word)
        return Adapter(str(fields["name"]), str(fields["path"]), bool(fields.get("is_3d_lora_weight")))
    except (ValueError, LookupError, TypeError):
        return Adapter(word, "")
