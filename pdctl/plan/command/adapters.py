"""The LoRA adapters in an engine's command. They are the one part of it that can change while it runs."""

import json
from dataclasses import dataclass, replace

from pdctl.engine.flag_values import as_word, from_json
from pdctl.engine.settings import EngineSettings
from pdctl.plan.inputs.adapter_slots import LAST_SLOT, adapter_limit, slot_count
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import Instance
from pdctl.topology.schema import Role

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


def with_path(settings: EngineSettings, old: str, new: str) -> EngineSettings:
    def moved(word: str) -> str:
        adapter, fields = _read(word), from_json(word)
        kept = fields if isinstance(fields, dict) else {"name": adapter.name}
        return as_word({**kept, "path": new}) if adapter.path == old else word

    return settings.with_flags({FLAG: [*map(moved, _words(settings))]})


def with_spare_slot(settings: EngineSettings, inputs: Inputs, role: Role, notes: Notes) -> EngineSettings:
    """Only the supervisor counts what an engine has loaded, so nobody else may load adapters."""
    if adapter_limit(inputs, role) is None:
        return settings
    if not settings.get("max-loras"):
        settings = settings.with_flags({"max-loras": slot_count(inputs, role)})
        notes.choose("max-loras", slot_count(inputs, role), f"the last slot stays empty, since {LAST_SLOT}")
    if _allows_updates(settings):
        notes.warn(f"{_RUNTIME_UPDATES} is left out, since {LAST_SLOT}; `pdctl reload` still loads adapters")
        return settings.without(_RUNTIME_UPDATES)
    return settings


def with_runtime_updates(instance: Instance) -> Instance:
    """Only for `up`, whose engines listen on loopback: whoever reaches these routes can load any weights."""
    if not instance.settings.get("enable-lora") or _RUNTIME_UPDATES in instance.settings:
        return instance
    return replace(instance, settings=instance.settings.with_env({_RUNTIME_UPDATES: "1"}))


def can_become(running: Instance, wanted: Instance) -> bool:
    """Whether loading and unloading adapters is all that it takes."""
    is_allowed = _allows_updates(with_runtime_updates(running).settings)
    one, other = (
        replace(each, settings=each.settings.without(FLAG), adapter_stamps={}) for each in (running, wanted)
    )
    return is_allowed and one == other


def _allows_updates(settings: EngineSettings) -> bool:
    return settings.env.get(_RUNTIME_UPDATES, "").strip().lower() in ("1", "true")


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
