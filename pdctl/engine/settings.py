"""One engine's flags and variables. Nothing else spells them out, joins them or turns them into words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pdctl.engine.capabilities import Capabilities, shipped
from pdctl.engine.flag_values import as_word, canonical, from_json, merged
from pdctl.engine.setting_table import SETTINGS, Setting
from pdctl.errors import BadInputError

_EXTENDED_FLAGS = ("kv-transfer-config", "additional-config")  # pdctl adds keys to these


def full_name(key: str, capabilities: Capabilities | None = None) -> str:
    """The flag that vLLM takes `key` for, as NAME or no-NAME. What follows a dot is a JSON key."""
    stem, dot, rest = key.partition(".")
    # A retired flag may be the start of one that is left, and must not turn into it.
    flags = () if stem in SETTINGS else (capabilities or shipped()).matches(stem)
    # Where a later release made it ambiguous by adding a longer flag, it still means the shorter.
    return flags[0] + dot + rest if flags and all(each.startswith(flags[0]) for each in flags) else key


def unaliased(name: str) -> str:
    """`tensor-parallel-size` for `tp`. Unlike an abbreviation, an alias means the same in every release."""
    return next((flag.name for flag in shipped().flags.values() if name in flag.aliases), name)


@dataclass(frozen=True)
class EngineSettings:
    flags: Mapping[str, Any] = field(
        default_factory=dict
    )  # as written, under full names; None leaves one out
    env: Mapping[str, str] = field(default_factory=dict)
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)  # by name, such as prefill.args

    @classmethod
    def read(
        cls,
        sections: Mapping[str, tuple[Mapping[str, Any], Mapping[str, str]]],
        capabilities: Capabilities | None = None,
    ) -> "EngineSettings":
        """From each section's flags and variables. A later section's replace an earlier one's."""
        flags, sources = {}, {}
        env: dict[str, str] = {}
        for section, (own_flags, own_env) in sections.items():
            for key, value in own_flags.items():
                name = full_name(key, capabilities)
                if name.startswith("no-") and isinstance(value, bool):
                    name, value = name.removeprefix("no-"), not value
                flags[name], sources[_stem(name)] = value, f"{section}.args"
            env |= own_env
            sources |= dict.fromkeys(own_env, f"{section}.env")
        settings = cls(flags, env, sources)
        # Given both `flag` and `flag.key`, vLLM would keep only the second.
        stems = {_stem(key) for key in flags if "." in key and not key.endswith("+")}
        for name in sorted({*_EXTENDED_FLAGS, *stems.intersection(flags)}):
            if isinstance(whole := settings.written(name), Mapping):
                settings = settings.with_flags({name: whole})
        return settings

    def __contains__(self, name: str) -> bool:
        return name in self.flags or name in self.env

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*map(_stem, self.flags), *self.env]))

    def written(self, name: str) -> Any:
        """The whole value, be it a mapping, JSON text, or parts such as `flag.key`."""
        value = from_json(self.flags[name]) if name in self.flags else self.env.get(name)
        parts = SETTINGS[name].parts if name in SETTINGS else {}
        for key, part in self.flags.items():
            stem, *path = (name, parts[key]) if key in parts else key.split(".")
            if stem == name and path and part is not None:
                part = _json_part(part)
                for step in reversed(path):
                    part = {step: part}
                value = merged(value if isinstance(value, Mapping) else {}, part)
        return value

    def get(self, name: str) -> Any:
        """As vLLM reads it, or None for its default. Raises for a value that its row can't read."""
        value = self.written(name)
        return None if value is None else (SETTINGS.get(name) or Setting(name)).parse(name, value)

    def unreadable(self) -> dict[str, BadInputError]:
        errors = {}
        for name in self:
            try:
                self.get(name)
            except BadInputError as error:
                errors[name] = error
        return errors

    def with_flags(self, flags: Mapping[str, Any]) -> "EngineSettings":
        """Each replaces the flag of its name, with all of that flag's parts."""
        kept = {key: value for key, value in self.flags.items() if key in flags or _stem(key) not in flags}
        return replace(self, flags={**kept, **flags})

    def with_env(self, env: Mapping[str, str]) -> "EngineSettings":
        return replace(self, env={**self.env, **env})

    def without(self, *names: str) -> "EngineSettings":
        flags = {key: value for key, value in self.flags.items() if _stem(key) not in names}
        return replace(
            self, flags=flags, env={key: text for key, text in self.env.items() if key not in names}
        )

    def over(self, defaults: "EngineSettings") -> "EngineSettings":
        """A mapping keeps the default's other keys."""
        flags = dict(defaults.flags)
        for name, value in self.flags.items():
            are_mappings = isinstance(value, dict) and isinstance(flags.get(name), dict)
            flags[name] = {**flags[name], **value} if are_mappings else value
        return replace(self, flags=flags, env={**defaults.env, **self.env})

    def argv(self) -> tuple[str, ...]:
        return tuple(word for flag, value in self.flags.items() for word in _words(flag, value))

    def meaning(self, name: str) -> Any:
        """Equal for all ways to write one value, and None for each way to ask for the default."""
        value = self.get(name)
        value = SETTINGS[name].kv_part(value) if name in SETTINGS else value
        return None if value is False or value in (None, "", [], {}) else canonical(value)

    def kv_identity(self) -> dict[str, Any]:
        """The settings that shape KV. Engines may exchange KV only where these are equal."""
        meanings = {name: self.meaning(name) for name, row in SETTINGS.items() if row.shapes}
        return {name: meaning for name, meaning in meanings.items() if meaning is not None}

    def breaks_connectors(self) -> bool:
        """vLLM takes no connector beside CUDA's expandable segments, unless it uses its own allocator."""
        is_exempt = self.get("enable-sleep-mode") or self.get("enable-cumem-allocator")
        return "expandable_segments:True" in self.env.get("PYTORCH_CUDA_ALLOC_CONF", "") and not is_exempt


def _stem(key: str) -> str:
    return key.partition(".")[0]


def _json_part(value: Any) -> Any:
    """vLLM reads a part's text as JSON where it can."""
    whole = from_json(f"[{value}]") if isinstance(value, str) else None
    return whole[0] if isinstance(whole, list) and len(whole) == 1 else value


def _words(flag: str, value: Any) -> list[str]:
    if value is None or value in ([], ()):  # vLLM refuses a list's flag with no value
        return []
    if isinstance(value, bool) and "." not in flag:
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(as_word, value)]
    text = as_word(value)
    # Apart from its flag, a value that starts with a dash would be read as another flag.
    return [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
