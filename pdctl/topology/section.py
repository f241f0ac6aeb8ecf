"""What every section of the topology file is built from."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from pdctl.units import MAX_CPU_ID, parse_cpu_list, parse_size


class Section(BaseModel):
    """A field's docstring is its description in docs/topology.md and in the JSON Schema."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[\d.]+", value):
        raise ValueError(f"{value} has no unit: write {value}GiB, {value}MiB or {value}B")
    return parse_size(value)


def _seconds(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|sec|m|min|h)", value)
    if not match:
        return value
    return float(match[1]) * {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}[match[2]]


def _ids(value: Any) -> tuple[int, ...]:
    parts = value if isinstance(value, list | tuple) else [value]
    ids = parse_cpu_list(",".join(map(str, parts)))
    if not ids:
        raise ValueError("the list is empty: name at least one id, or leave the key out")
    return ids


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name has letters, digits and _, and starts with no digit")
    return name


_SHORT_FLAGS = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "cc": "compilation-config",
    "sc": "speculative-config",
}


def flag_name(key: str) -> str:
    """`max-model-len` for `--max_model_len`. What follows a dot is a JSON key, and stays as it is."""
    name, dot, rest = key.strip().lstrip("-").partition(".")
    name = name.lower().replace("_", "-")
    return _SHORT_FLAGS.get(name, name) + dot + rest


def _flag(key: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]*(\.[\w.+-]+)?", flag_name(key), re.ASCII):
        raise ValueError("this is not a flag's name: write each flag as `max-model-len: 8192`")
    return flag_name(key)


_ID = {"type": "integer", "minimum": 0, "maximum": MAX_CPU_ID}
_RANGES = {"type": "string", "pattern": r"^\s*\d+(\s*-\s*\d+)?(\s*,\s*\d+(\s*-\s*\d+)?)*\s*$"}
_SIZE = {"type": "string", "pattern": r"^\d+(\.\d+)? ?([KMGTkmgt][Ii]?[Bb]?|[Bb])$"}
_DURATION = {"type": "string", "pattern": r"^\d+(\.\d+)? ?(ms|s|sec|m|min|h)$"}
_SECONDS = WithJsonSchema({"title": "time", "anyOf": [{"type": "number", "minimum": 0}, _DURATION]})
_WEEK = 7 * 24 * 3600

Size = Annotated[
    int, Field(gt=0, lt=2**60), BeforeValidator(_size), WithJsonSchema({"title": "size", **_SIZE})
]
Seconds = Annotated[float, Field(ge=0, le=_WEEK), BeforeValidator(_seconds), _SECONDS]
Timeout = Annotated[float, Field(gt=0, le=_WEEK), BeforeValidator(_seconds), _SECONDS]
WholeSeconds = Annotated[int, Field(ge=1, le=_WEEK), BeforeValidator(_seconds), _SECONDS]
Ids = Annotated[
    tuple[int, ...],
    BeforeValidator(_ids),
    WithJsonSchema(
        {
            "title": "ids",
            "anyOf": [_ID, _RANGES, {"type": "array", "minItems": 1, "items": {"anyOf": [_ID, _RANGES]}}],
        }
    ),
]
Args = Annotated[dict[Annotated[str, AfterValidator(_flag)], Any], WithJsonSchema({"type": "object"})]
Env = Annotated[
    dict[Annotated[str, AfterValidator(_variable_name)], str],
    WithJsonSchema(
        {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean", "null"]}}
    ),
]
