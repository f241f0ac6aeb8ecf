"""What every section of the topology file is built from."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic.fields import FieldInfo

from pdctl.errors import MAX_FAULTS, BadInputError
from pdctl.topology import binding
from pdctl.topology.binding import NULLS, Cursor, ReadWith, Written, flag_name, is_bare
from pdctl.topology.document import Node, Pair
from pdctl.topology.limits import limit_behind
from pdctl.topology.overrides import nest, overlay
from pdctl.topology.spelling import nearest, same, section_in, shown, suggest, suggest_key
from pdctl.units import MAX_CPU_ID, parse_cpu_list, parse_size


class SettingError(ValueError):
    """A validator's refusal, with its fix. One that judges a whole section names the key to blame."""

    def __init__(self, message: str, fix: str, key: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix
        self.key = key


class Section(BaseModel):
    """A field's docstring is its description in docs/topology.md and in the JSON Schema."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    alternatives: ClassVar[tuple[str, ...]] = ()  # an option that sets one of these keys drops the others
    shorthand: ClassVar[str | None] = None  # the key that one value in place of the whole section stands for

    @model_validator(mode="before")
    @classmethod
    def _from_document(cls, value: Any, info: ValidationInfo) -> Any:
        return (
            cls.read(value, info.context["faults"]) if info.context and isinstance(value, Written) else value
        )

    @classmethod
    def read(cls, written: Written, faults: list[BadInputError]) -> dict[str, Any]:
        """The values by canonical key, each layer over the last. Inner sections are read in their turn.

        What can't be read is left out and added to `faults`, so that the rest is still checked.
        """
        at, fields = written.at, cls.model_fields
        example = ", ".join(list(fields)[:4]) if at.path else "`model: Qwen/Qwen3-8B`"
        data: dict[str, Any] = {}
        for layer in written.layers:
            change = {}
            if cls.shorthand and isinstance(layer.value, str) and layer.value:
                data, layer = {}, nest([cls.shorthand], layer)
            with _noted(faults):
                for key, pair in binding.entries(layer, at, lambda key: same(key, fields) or key, example):
                    if key in fields:
                        with _noted(faults):
                            change[key] = _read_field(fields[key], pair.node, at / key, data.get(key))
                    elif (at.path or not cls._is_scratch(pair)) and len(faults) <= MAX_FAULTS:
                        faults.append(cls._unknown(key, pair, at))
            if any(change.get(key) is not None for key in cls.alternatives):
                change = {**dict.fromkeys(cls.alternatives), **change}
            data = overlay(data, change, at.path)
        return data

    @classmethod
    def _unknown(cls, key: str, pair: Pair, at: Cursor) -> BadInputError:
        if limit := limit_behind(key, pair.node.value, at.path):
            return pair.place.error(f"{at / key}: {limit.fact}", limit.way)
        inside = f" in {at}" if at.path else ""
        fix = suggest_key(key, cls.model_fields, at.root)
        return pair.place.error(f"unknown key {shown(key)}{inside}", fix)

    @classmethod
    def _is_scratch(cls, pair: Pair) -> bool:
        """A top-level key that is there for an editor, or to hold an anchor, and is no misspelt setting."""
        holds_anchor = pair.node.anchored and not nearest(pair.key, cls.model_fields)
        return holds_anchor or pair.key.lower().startswith(("x-", ".", "$schema"))


@contextmanager
def _noted(faults: list[BadInputError]) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        faults.append(error)


def _read_field(field: FieldInfo, node: Node, at: Cursor, earlier: Any) -> Any:
    """None means: back to the default."""
    if is_bare(node, *NULLS):
        return None
    if section_in(field.annotation):
        return Written((*(earlier.layers if earlier else ()), node), at)
    if is_bare(node, ""):
        return None
    if get_origin(field.annotation) is Literal:
        return read_choice(node, at, field.annotation)
    reader = next((each.read for each in field.metadata if isinstance(each, ReadWith)), binding.read_scalar)
    return reader(node, at)


def read_choice(node: Node, at: Cursor, literal: Any) -> Any:
    text = str(binding.read_scalar(node, at))
    choices = {str(choice): choice for choice in get_args(literal)}
    if (name := same(text, choices)) and not text.startswith("-"):
        return choices[name]
    raise node.place.error(f"{at}: {shown(text)} is not a valid choice", suggest(text, choices))


def _read_env(node: Node, at: Cursor) -> dict[str, str | None]:
    """In a file `null` is text like any other. In an option, which has no lines, it removes the variable."""
    texts = binding.read_texts(node, at)
    pairs = node.value if isinstance(node.value, tuple) and node.place.line is None else ()
    return {**texts, **{pair.key: None for pair in pairs if is_bare(pair.node, "null") and not pair.merged}}


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[\d.]+", value):
        raise SettingError(f"{value} has no unit", f"Write {value}GiB, {value}MiB or {value}B.")
    return parse_size(value)


def _seconds(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|sec|m|min|h)", value)
    if not match:
        return value
    return float(match[1]) * {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}[match[2]]


def _auto_or(value: Any, read: Callable[[Any], Any]) -> Any:
    try:
        return "auto" if same(str(value), ["auto"]) else read(value)
    except ValidationError:
        raise SettingError(
            f"expected `auto` or a time, not {shown(value)}",
            "Write `auto`, a time such as `200ms`, or `0` to turn it off.",
        ) from None


def _ids(value: Any) -> tuple[int, ...]:
    parts = value if isinstance(value, list | tuple) else [value]
    ids = parse_cpu_list(",".join(map(str, parts)))
    if not ids:
        raise SettingError("the list is empty", "Name at least one id, or leave the key out.")
    return ids


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name has letters, digits and _, and starts with no digit")
    return name


def _flag(key: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]*(\.[\w.+-]+)?", flag_name(key), re.ASCII):
        raise SettingError("this is not a flag's name", "Write each flag as `max-model-len: 8192`.")
    return flag_name(key)


_ID = {"type": "integer", "minimum": 0, "maximum": MAX_CPU_ID}
_RANGES = {"type": "string", "pattern": r"^\s*\d+(\s*-\s*\d+)?(\s*,\s*\d+(\s*-\s*\d+)?)*\s*$"}
_SIZE = {"type": "string", "pattern": r"^\d+(\.\d+)? ?([KMGTkmgt][Ii]?[Bb]?|[Bb])$"}
_DURATION = {"type": "string", "pattern": r"^\d+(\.\d+)? ?(ms|s|sec|m|min|h)$"}
_TIME = {"title": "time", "anyOf": [{"type": "number", "minimum": 0}, _DURATION]}
_SECONDS = WithJsonSchema(_TIME)
_WEEK = 7 * 24 * 3600

Size = Annotated[
    int, Field(gt=0, lt=2**60), BeforeValidator(_size), WithJsonSchema({"title": "size", **_SIZE})
]
Seconds = Annotated[float, Field(ge=0, le=_WEEK), BeforeValidator(_seconds), _SECONDS]
SecondsOrAuto = Annotated[
    float | Literal["auto"],
    GetPydanticSchema(lambda _, schema_of: schema_of(Seconds)),  # a union would report each fault twice
    WrapValidator(_auto_or),
    PlainSerializer(lambda value: value),
    WithJsonSchema({"anyOf": [{"const": "auto"}, _TIME]}),
]
Timeout = Annotated[float, Field(gt=0, le=_WEEK), BeforeValidator(_seconds), _SECONDS]
WholeSeconds = Annotated[int, Field(ge=1, le=_WEEK), BeforeValidator(_seconds), _SECONDS]
_Ids = Annotated[
    tuple[int, ...],
    BeforeValidator(_ids),
    WithJsonSchema(
        {
            "title": "ids",
            "anyOf": [_ID, _RANGES, {"type": "array", "minItems": 1, "items": {"anyOf": [_ID, _RANGES]}}],
        }
    ),
]
LIST = ReadWith(binding.read_list)
Ids = Annotated[_Ids | None, LIST]
Args = Annotated[
    dict[Annotated[str, AfterValidator(_flag)], Any],
    ReadWith(binding.read_args),
    WithJsonSchema({"type": "object"}),
]
Env = Annotated[
    dict[Annotated[str, AfterValidator(_variable_name)], str],
    ReadWith(_read_env),
    WithJsonSchema(
        {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean", "null"]}}
    ),
]
