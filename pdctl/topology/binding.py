"""What a section's validator is given: the nodes that were written for it, and how to read them.

Scalars go on as text, and pydantic gives them their types. Only what goes to vLLM is typed here.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from pdctl.engine.settings import unaliased
from pdctl.masking import mask_text
from pdctl.topology.document import Node, Pair, Place
from pdctl.topology.spelling import shown

KeyPath = tuple[str | int, ...]

NULLS = ("null", "Null", "NULL", "~")
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = {**_BOOLEANS, "yes": True, "no": False, "on": True, "off": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_DECIMAL = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


def dotted(path: KeyPath) -> str:
    return ".".join(mask_text(str(part)[:60]) for part in path)


def flag_name(key: str) -> str:
    """`max-model-len` for `--max_model_len`. What follows a dot is a JSON key, and stays as it is."""
    name, dot, rest = key.strip().lstrip("-").partition(".")
    name = name.lower().replace("_", "-")
    return unaliased(name) + dot + rest


@dataclass(frozen=True)
class Cursor:
    """A key's path while a topology is read. All cursors share the record of where each key was written."""

    root: type[BaseModel]
    path: KeyPath = ()
    places: dict[KeyPath, Place] = field(default_factory=dict)

    def __truediv__(self, key: str | int) -> "Cursor":
        return replace(self, path=(*self.path, key))

    def __str__(self) -> str:
        return dotted(self.path)

    def place_of(self, path: KeyPath) -> Place | None:
        """Where `path` was written, or else the nearest section that holds it."""
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next((self.places[prefix] for prefix in prefixes if prefix in self.places), None)


@dataclass(frozen=True)
class Written:
    """A section as the file and then each option wrote it."""

    layers: tuple[Node, ...]
    at: Cursor


@dataclass(frozen=True)
class ReadWith:
    """Annotates a field that holds more than one line of text."""

    read: Callable[[Node, Cursor], Any]


def is_bare(node: Node, *texts: str) -> bool:
    return not node.quoted and node.value in texts


def entries(
    node: Node, at: Cursor, canonical: Callable[[str], str], example: str
) -> Iterator[tuple[str, Pair]]:
    if is_bare(node, ""):
        return
    if not isinstance(node.value, tuple):
        found = "a list" if isinstance(node.value, list) else shown(node.value)
        raise node.place.error(
            f"{str(at) or 'a topology'} holds `key: value` pairs, not {found}",
            f"Write keys such as {example}, with a space after each colon.",
        )
    seen: dict[str, Pair] = {}
    for pair in node.value:
        key = canonical(pair.key)
        if key not in seen:
            seen[key] = pair
            at.places[(*at.path, key)] = pair.place
            yield key, pair
        elif not pair.merged:
            first = f" (first on line {seen[key].place.line})" if pair.place.line else ""
            raise pair.place.error(f"duplicate key {shown(at / key)}{first}", "Keep one of them.")


def _text(node: Node, at: Cursor) -> str:
    if isinstance(node.value, str):
        return node.value
    found = "a list" if isinstance(node.value, list) else "a mapping"
    raise node.place.error(f"{at} takes one value, not {found}", "Give one value. If it is text, quote it.")


def read_scalar(node: Node, at: Cursor) -> str | None:
    if is_bare(node, "", *NULLS):
        return None
    text = _text(node, at).strip()
    if re.fullmatch("[“‘„].*[”’“]", text):
        raise node.place.error(f"{at}: the quotes are typographic", 'Use plain ones ("), or none.')
    return text


def read_list(node: Node, at: Cursor) -> list[str | None]:
    """One value counts as a list of one."""
    if isinstance(node.value, list):
        return [read_scalar(item, at / index) for index, item in enumerate(node.value)]
    return [read_scalar(node, at)]


def read_mapping(node: Node, at: Cursor, read: Callable[[Node, Cursor], Any] = read_scalar) -> dict[str, Any]:
    return {key: read(pair.node, at / key) for key, pair in entries(node, at, str, "`NAME: value`")}


def read_texts(node: Node, at: Cursor) -> dict[str, str]:
    """Each value exactly as it was written, `null` too."""
    return read_mapping(node, at, _text)


def read_json(node: Node, at: Cursor) -> Any:
    """A value that the schema leaves open, typed as JSON would type it."""
    if isinstance(node.value, list):
        return [read_json(item, at / index) for index, item in enumerate(node.value)]
    if isinstance(node.value, tuple):
        return read_mapping(node, at, read_json)
    text = node.value
    if node.quoted:
        return text
    if is_bare(node, "", *NULLS):
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def read_args(node: Node, at: Cursor) -> dict[str, Any]:
    args = {}
    example = "`max-model-len: 8192` and `enforce-eager: true`"
    for key, pair in entries(node, at, lambda key: flag_name(key).removeprefix("no-"), example):
        if is_bare(pair.node, ""):
            raise pair.place.error(f"{at}: {shown(pair.key)} has no value", f"Write flags as {example}.")
        value = _flag_value(pair.node, at / key)
        if key != flag_name(pair.key):
            if not isinstance(value, bool):
                raise pair.place.error(f"{at}: {shown(pair.key)} is a switch", "Write true.")
            value = not value
        args[key] = value
    return args


def _flag_value(node: Node, at: Cursor) -> Any:
    """A number only if it prints as it was written, so that `revision: 1.10` reaches vLLM unchanged."""
    if isinstance(node.value, list):
        return [_flag_value(item, at) for item in node.value]
    value = read_json(node, at)
    if not isinstance(node.value, str) or value is None:
        return value
    switches = _BOOLEANS if node.quoted else _SWITCHES
    prints_alike = str(value) == node.value and "e" not in node.value
    return switches.get(node.value.lower(), value if prints_alike else node.value)
