"""Values of flags and variables, read as vLLM reads them.

A reader takes a setting's name and its value as written. It returns None where that asks for vLLM's default.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pdctl.errors import BadInputError

Reader = Callable[[str, Any], Any]
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def vllm_number(value: Any) -> int | None:
    """Where 8k is 8,000 and 8K is 8,192."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,3})?)([kKmMgGtT]?)", str(value))
    if not match:
        return None
    power = " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


def from_json(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = (key for key in over if isinstance(over[key], Mapping) and isinstance(under.get(key), Mapping))
    return {**under, **over, **{key: merged(under[key], over[key]) for key in both}}


def as_word(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return str(value)


def canonical(value: Any) -> Any:
    """Equal for values that reach vLLM alike, such as 8 and "8", or one name and a list of it."""
    if isinstance(value, list | tuple):
        return canonical(value[0]) if len(value) == 1 else [*map(canonical, value)]
    if isinstance(value, Mapping):
        return {key: _canonical_json(inner) for key, inner in value.items()}
    return "" if value is None else as_word(value)


def _canonical_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return canonical(value)
    return [*map(_canonical_json, value)] if isinstance(value, list) else json.dumps(value, default=str)


def plain(name: str, value: Any) -> Any:
    return None if value == "auto" else value


def synonyms(meanings: Mapping[str, str]) -> Reader:
    return lambda name, value: meanings.get(str(value), value)


def count(name: str, value: Any) -> int:
    if not (number := vllm_number(value)):
        raise BadInputError(
            f"`{name}` must be a positive number, not {value!r}", "Write it in digits, or as in 4k."
        )
    return number


def count_unless(*defaults: str) -> Reader:
    return lambda name, value: None if str(value) in defaults else count(name, value)


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise BadInputError(f"`{name}` must be a mapping, or JSON text of one", "Write it as {key: value}.")
    return value


def fraction(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(value) <= 1:
            return float(value)
    raise BadInputError(f"`{name}` can't be {value!r}", "Use a fraction, such as 0.9.")


def dtype(name: str, value: Any) -> str | None:
    full = {"half": "float16", "float": "float32", "auto": None}.get(str(value), str(value))
    if full is not None and full not in DTYPE_BYTES:
        raise BadInputError(f"`{name}` can't be {value!r}", f"Use auto, {', '.join(DTYPE_BYTES)}.")
    return full
