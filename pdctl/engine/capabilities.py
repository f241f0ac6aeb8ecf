"""The flags, connectors and quantization methods that an engine has, as it reports them itself.

A false refusal is worse than a miss, so each `fault` is None wherever the answer is in doubt.
`python -m pdctl.engine.capabilities PYTHON` writes the shipped table again, from that engine.
"""

import hashlib
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from pdctl.engine.environment import Engine
from pdctl.engine.probe import Reply, run_probe
from pdctl.paths import cache_dir

_FORMAT = 1
_SHIPPED = Path(__file__).with_name("capabilities.json")
_PROBE = Path(__file__).parent / "probes/capabilities.py"
_INSTALLED_FILE = "pdctl-capabilities.json"  # in an environment that `pdctl install` made
_RETRY_SECONDS = 3600  # after a failure, whose cause may have passed, such as a lack of memory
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
    return _from_record(json.loads(_SHIPPED.read_text()), is_installed=False)


def capabilities_of(engine: Engine | None) -> Capabilities:
    """Takes about 15 s the first time. Without an engine, or if it gives no answer, the shipped table."""
    if engine is None or not engine.site_dirs:
        return shipped()
    cached = cache_dir() / "capabilities" / f"{_digest(engine.python)}.json"
    record = _read(_installed_file(engine), engine) or _read(cached, engine) or _ask(engine, cached)
    return _from_record(record, is_installed=True) if "flags" in record else shipped()


def store_capabilities(engine: Engine) -> str | None:
    """For `pdctl install`: keeps the answer with the environment, for all its users. Returns any error."""
    path = _installed_file(engine)
    record = _read(path, engine)
    return None if record and "flags" in record else _ask(engine, path).get("error")


def module_exists(engine: Engine, module: str, env: Mapping[str, str]) -> bool:
    """With `env` over ours, such as a role's PYTHONPATH. True if the engine's Python gives no answer."""
    return bool(
        run_probe(engine.python, "find_module", module, timeout=30, env=env).answers.get("found", True)
    )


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


def _from_record(record: Mapping[str, Any], *, is_installed: bool) -> Capabilities:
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


def _installed_file(engine: Engine) -> Path:
    return Path(engine.python).parent.parent / _INSTALLED_FILE


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _key(engine: Engine) -> str:
    """Changes when a package is added, removed or installed again, or a checkout's flags are edited."""
    patterns = ("*-info", "vllm/engine/arg_utils.py")
    paths = sorted(path for site in engine.site_dirs for each in patterns for path in Path(site).glob(each))
    return _digest((_PROBE.read_bytes(), [(path.name, int(path.lstat().st_mtime)) for path in paths]))


def _read(path: Path, engine: Engine) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record: dict[str, Any] = json.loads(path.read_text())
        is_current = (record["version"], record["key"]) == (_FORMAT, _key(engine))
        if is_current and ("flags" in record or time.time() - path.stat().st_mtime < _RETRY_SECONDS):
            return record
    return None


def _probe(engine: Engine, *args: str) -> Reply:
    env = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    return run_probe(
        engine.python, "capabilities", *args, timeout=180, library_dirs=engine.library_dirs, env=env
    )


def _ask(engine: Engine, path: Path) -> dict[str, Any]:
    """A failure is kept too, so that it does not slow every command."""
    record = {"version": _FORMAT, "key": _key(engine), "vllm": engine.version}
    reply = _probe(engine)
    record |= reply.answers or {"error": reply.last_line or "it gave no answer"}
    with suppress(OSError):  # a read-only home only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_text(json.dumps(record))
            Path(scratch, path.name).replace(path)
    return record


if __name__ == "__main__":
    from pdctl.engine.inspection import inspect_engine

    newest = inspect_engine(sys.argv[1])
    answer = _probe(newest, "--any-device")
    if not answer.answers:
        sys.exit(answer.output)
    answer.answers["flags"].sort(key=lambda flag: flag["name"])
    table = json.dumps({"version": _FORMAT, "vllm": newest.version, **answer.answers}, separators=(",", ":"))
    # A line for each flag and each part, so that a new release's changes can be read.
    _SHIPPED.write_text(re.sub(r'(?=\{"name"|"(connector|quantization_m|has_)\w+":)', "\n", table) + "\n")
