"""The flags, connectors and quantization methods that an engine has, as it reports them itself.

A false refusal is worse than a miss, so each `fault` is None wherever the answer is in doubt.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

SHIPPED = Path(__file__).with_name("capabilities.json")
_CONNECTOR_PACKAGE = "vllm.distributed.kv_transfer."
_SIZE = re.compile(r"\b(\d+[KMGT]|\d+(\.\d+)?[kmgt])\b")
_KINDS: dict[str, tuple[str, Any]] = {
    "int": ("a whole number", int),
    "float": ("a number", float),
    "size": ("a whole number, or a size such as 32k", lambda text: int(_SIZE.sub("1", text))),
    "json": ("a mapping or JSON text", lambda text: json.loads(_SIZE.sub("1", text))),
    "text": ("text", str),
}


@dataclass(frozen=True)
class Flag:
    name: str  # with no dashes in front
    aliases: tuple[str, ...] = ()  # other long names, and short ones such as "tp"
    kind: Literal["switch", "int", "float", "size", "json", "text"] = "text"  # of each value
    choices: tuple[str, ...] = ()
    words: tuple[str, ...] = ()  # taken besides the kind's values and the choices, such as "auto"
    nargs: int | str | None = None  # argparse's: "+" for a list
    negations: tuple[str, ...] = ()  # the names that turn a switch off

    def fault(self, value: object) -> str | None:
        """Why vLLM would reject or misread this YAML value, given for the whole flag and not a dotted key."""
        values = list(value) if isinstance(value, list | tuple) else [value]
        if value is None or not values:  # the flag is left out
            return None
        if value is False and not self.negations:
            return f"`{self.name}` can't be false, since vLLM has no `no-{self.name}`"
        if self.kind == "switch":
            # vLLM turns a switch on whatever word follows it.
            is_clear = value is False or str(value).lower() in ("true", "yes", "on", "1", "")
            return None if is_clear else f"`{self.name}` takes true or false"
        if value is True:
            return None if self.nargs in ("?", "*") else f"`{self.name}` needs a value"
        count = 1 if self.nargs in (None, "?") else self.nargs
        if isinstance(count, int) and len(values) != count:
            return f"`{self.name}` takes {'one value' if count == 1 else f'{count} values'}"
        texts = (json.dumps(v, default=str) if isinstance(v, dict | list | bool) else str(v) for v in values)
        return next(filter(None, map(self._text_fault, texts)), None)

    def _text_fault(self, text: str) -> str | None:
        if text.strip().lower() in map(str.lower, self.words):
            return None
        wanted, parse = _KINDS[self.kind]
        with suppress(ValueError, RecursionError):
            parsed = parse(text)
            if not self.choices or str(parsed) in self.choices:
                return None
        if self.choices:
            return f"`{self.name}` takes one of {', '.join(self.choices)}{_hint(text, self.choices)}"
        return f"`{self.name}` takes {wanted}"


@dataclass(frozen=True)
class Capabilities:
    version: str
    flags: Mapping[str, Flag]
    connectors: Mapping[str, str]  # name: module
    quantization_methods: tuple[str, ...]
    is_installed: bool  # False for the shipped table, which knows no plugin: warn, and don't refuse
    connector_modules: tuple[str, ...] = ()  # the files in vLLM's package of connectors
    has_quantization_overrides: bool = False  # a plugin may claim a checkpoint of any method

    def matches(self, spelling: str) -> tuple[str, ...]:
        """The flags that vLLM's parser takes this for, as NAME or no-NAME. Several mean it is ambiguous."""
        name, spellings = _flag_name(spelling), self._spellings
        if name in spellings:
            return (spellings[name],)
        return tuple(sorted({full for other, full in spellings.items() if name and other.startswith(name)}))

    def nearest(self, spelling: str) -> str | None:
        return _nearest(_flag_name(spelling), self._spellings, cutoff=0.75)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        flags = self.flags.values()
        on = {name: flag.name for flag in flags for name in (flag.name, *flag.aliases)}
        return on | {name: f"no-{flag.name}" for flag in flags for name in flag.negations}

    def connector_fault(self, name: str, module: str | None) -> str | None:
        if module is None and name not in self.connectors:
            return f"vLLM {self.version} has no connector `{name}`{_hint(name, self.connectors)}"
        if module == "":
            return "vLLM takes no empty `kv_connector_module_path`"
        if module is None or not module.startswith(_CONNECTOR_PACKAGE):
            return None
        if any(f"{_CONNECTOR_PACKAGE}{known}.".startswith(f"{module}.") for known in self.connector_modules):
            return None
        home = f" (`{name}` is in `{self.connectors[name]}`)" if self.connectors.get(name) else ""
        return f"vLLM {self.version} has no module `{module}`{home or _hint(name, self.connectors)}"

    def quantization_fault(self, method: str) -> str | None:
        """For the flag's value, or a checkpoint's `quant_method`, where vLLM takes other names too."""
        name = re.sub(r"^modelopt.*", "modelopt", method.lower())
        alias = {"compressed_tensors": "compressed-tensors", "auto-round": "inc"}.get(name)
        methods = self.quantization_methods
        if name in ("", "none") or self.has_quantization_overrides or {method, name, alias} & set(methods):
            return None
        return f"vLLM {self.version} has no quantization method `{method}`{_hint(method, methods)}"


@cache
def shipped() -> Capabilities:
    """The newest release's, on any device."""
    return from_record(json.loads(SHIPPED.read_text()), is_installed=False)


def _flag_name(spelling: str) -> str:
    return spelling.lstrip("-").partition(".")[0].replace("_", "-")


def _nearest(word: str, valid: Iterable[str], cutoff: float) -> str | None:
    def stem(name: str) -> str:
        return name[:80].lower().replace("connector", "")  # else any two connectors look alike

    names = {stem(name): name for name in valid}
    return next((names[name] for name in get_close_matches(stem(word), names, 1, cutoff)), None)


def _hint(word: str, valid: Iterable[str]) -> str:
    guess = _nearest(word, valid, cutoff=0.6)
    return f" (the nearest is `{guess}`)" if guess else ""


def from_record(record: Mapping[str, Any], *, is_installed: bool) -> Capabilities:
    flags = [{k: tuple(v) if isinstance(v, list) else v for k, v in f.items()} for f in record["flags"]]
    return Capabilities(
        version=record["vllm"],
        flags={fields["name"]: Flag(**fields) for fields in flags},  # type: ignore[arg-type,misc]
        connectors=record["connectors"],
        quantization_methods=tuple(record["quantization_methods"]),
        is_installed=is_installed,
        connector_modules=tuple(record["connector_modules"]),
        has_quantization_overrides=record["has_quantization_overrides"],
    )
