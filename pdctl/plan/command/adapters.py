"""The LoRA adapters in an engine's command. They are the one part of it that can change while it runs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pdctl.engine.flag_values import as_word, from_json
from pdctl.engine.settings import EngineSettings
from pdctl.plan.result import Instance

FLAG = "lora-modules"
_RUNTIME_UPDATES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


@dataclass(frozen=True, order=True)
class Adapter:
    name: str
    path: str
    is_3d: bool = False  # how a mixture of experts' weights are laid out
    stamp: str = ""  # of its weights; empty if they can't be found


def adapters_of(instance: Instance) -> frozenset[Adapter]:
    named = named_adapters(instance.settings)
    return frozenset(replace(each, stamp=instance.adapter_stamps.get(each.name, "")) for each in named)


def named_adapters(settings: EngineSettings) -> list[Adapter]:
    return [_read(word) for word in _words(settings)]


def with_paths(settings: EngineSettings, paths: Mapping[str, str]) -> EngineSettings:
    """With other paths for some adapters, given by the paths that they have now."""

    def moved(word: str) -> str:
        adapter = _read(word)
        if adapter.path not in paths:
            return word
        fields = from_json(word)
        kept = fields if isinstance(fields, dict) else {"name": adapter.name}
        return as_word({**kept, "path": paths[adapter.path]})

    return settings.with_flags({FLAG: [*map(moved, _words(settings))]}) if paths else settings


def with_runtime_updates(instance: Instance) -> Instance:
    """Only for `up`, whose engines listen on loopback: whoever reaches these routes can load any weights."""
    if not instance.settings.get("enable-lora") or _RUNTIME_UPDATES in instance.settings:
        return instance
    return replace(instance, settings=instance.settings.with_env({_RUNTIME_UPDATES: "1"}))


def can_become(running: Instance, wanted: Instance) -> bool:
    """Whether loading and unloading adapters is all that it takes."""
    is_allowed = with_runtime_updates(running).env.get(_RUNTIME_UPDATES, "").strip().lower() in ("1", "true")
    one, other = (
        replace(each, settings=each.settings.without(FLAG), adapter_stamps={}) for each in (running, wanted)
    )
    return is_allowed and one == other


def _words(settings: EngineSettings) -> list[str]:
    given = settings.get(FLAG)
    return [as_word(each) for each in (given if isinstance(given, list | tuple) else [given]) if each]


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
