"""Read a document's tree with the schema at hand: canonical keys, typed values, and the place of each."""

import math
import re
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pdctl.masking import mask_text
from pdctl.topology.document import Node, Pair, Place
from pdctl.topology.schema import VERSION, Topology
from pdctl.topology.section import Section, flag_name
from pdctl.topology.spelling import fold, nearest, same, section_in, shown, suggest, suggest_key

KeyPath = tuple[str | int, ...]

_NULLS = ("null", "Null", "NULL", "~")
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = {**_BOOLEANS, "yes": True, "no": False, "on": True, "off": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_DECIMAL = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


def dotted(path: KeyPath) -> str:
    return ".".join(mask_text(str(part)[:60]) for part in path)


class Binder:
    """Turns trees into data for `Topology`. None in the result means: back to the default."""

    def __init__(self) -> None:
        self.places: dict[KeyPath, Place] = {}

    def bind(self, root: Node) -> dict[str, Any]:
        if isinstance(root.value, tuple):
            _check_version(root.value)
        return self._section(root, Topology, ())

    def place_of(self, path: KeyPath) -> Place | None:
        """Where `path` was written, or else the nearest section that holds it."""
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next((self.places[prefix] for prefix in prefixes if prefix in self.places), None)

    def _value(self, node: Node, annotation: Any, path: KeyPath) -> Any:
        if _is_bare(node, *_NULLS):
            return None
        if section := section_in(annotation):
            return self._section(node, section, path)
        if _is_bare(node, ""):
            return None
        options = _options(annotation)
        if isinstance(node.value, str) and (choices := _choices(options)):
            return _choose(node.value, node.place, choices, path, free=str in options)
        for option in options:
            if get_origin(option) is dict:
                return self._mapping(node, get_args(option)[1], path)
            if get_origin(option) in (list, tuple) and not isinstance(node.value, tuple):
                items = node.value if isinstance(node.value, list) else [node]
                return [self._value(item, get_args(option)[0], (*path, i)) for i, item in enumerate(items)]
        if Any in options:
            return self._json(node, path)
        if isinstance(node.value, list) and path[-1] == "ucx_tls":
            return [_text(item, path) for item in node.value]
        text = _text(node, path).strip()
        if re.fullmatch("[“‘„].*[”’“]", text):
            raise node.place.error(
                f"{dotted(path)}: the quotes are typographic", 'Use plain ones ("), or none.'
            )
        return text

    def _section(self, node: Node, section: type[Section], path: KeyPath) -> dict[str, Any]:
        fields = section.model_fields
        data = {}
        example = ", ".join(list(fields)[:4]) if path else "`model: Qwen/Qwen3-8B`"
        for key, pair in self._entries(node, path, lambda key: same(key, fields) or key, example):
            if key in fields:
                data[key] = self._value(pair.node, fields[key].annotation, (*path, key))
            elif path or not _is_scratch(pair):
                inside = f" in {dotted(path)}" if path else ""
                raise pair.place.error(f"unknown key {shown(key)}{inside}", suggest_key(key, fields))
        return data

    def _mapping(self, node: Node, value_type: Any, path: KeyPath) -> dict[str, Any]:
        if path[1:] == ("args",):
            return self._args(node, path)
        entries = self._entries(node, path, str, "`NAME: value`")
        if value_type is str:
            return {key: _text(pair.node, (*path, key)) for key, pair in entries}
        if value_type is Any:
            return {key: self._json(pair.node, (*path, key)) for key, pair in entries}
        return {key: self._value(pair.node, value_type, (*path, key)) for key, pair in entries}

    def _args(self, node: Node, path: KeyPath) -> dict[str, Any]:
        args = {}
        example = "`max-model-len: 8192` and `enforce-eager: true`"
        for key, pair in self._entries(node, path, lambda key: flag_name(key).removeprefix("no-"), example):
            if _is_bare(pair.node, ""):
                raise pair.place.error(
                    f"{dotted(path)}: {shown(pair.key)} has no value", f"Write flags as {example}."
                )
            value = self._flag_value(pair.node, (*path, key))
            if key != flag_name(pair.key):
                if not isinstance(value, bool):
                    raise pair.place.error(f"{dotted(path)}: {shown(pair.key)} is a switch", "Write true.")
                value = not value
            args[key] = value
        return args

    def _flag_value(self, node: Node, path: KeyPath) -> Any:
        """A number only if it prints as it was written, so that `revision: 1.10` reaches vLLM unchanged."""
        if isinstance(node.value, list):
            return [self._flag_value(item, path) for item in node.value]
        value = self._json(node, path)
        if not isinstance(node.value, str) or value is None:
            return value
        switches = _BOOLEANS if node.quoted else _SWITCHES
        prints_alike = str(value) == node.value and "e" not in node.value
        return switches.get(node.value.lower(), value if prints_alike else node.value)

    def _json(self, node: Node, path: KeyPath) -> Any:
        """A value that the schema leaves open, typed as JSON would type it."""
        if isinstance(node.value, list):
            return [self._json(item, (*path, i)) for i, item in enumerate(node.value)]
        if isinstance(node.value, tuple):
            return self._mapping(node, Any, path)
        text = node.value
        if node.quoted:
            return text
        if _is_bare(node, "", *_NULLS):
            return None
        if _INTEGER.fullmatch(text):
            return int(text)
        if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
            return float(text)
        return _BOOLEANS.get(text.lower(), text)

    def _entries(
        self, node: Node, path: KeyPath, canonical: Callable[[str], str], example: str
    ) -> Iterator[tuple[str, Pair]]:
        if _is_bare(node, ""):
            return
        if not isinstance(node.value, tuple):
            found = "a list" if isinstance(node.value, list) else shown(node.value)
            raise node.place.error(
                f"{dotted(path) or 'a topology'} holds `key: value` pairs, not {found}",
                f"Write keys such as {example}, with a space after each colon.",
            )
        seen: dict[str, Pair] = {}
        for pair in node.value:
            key = canonical(pair.key)
            if key not in seen:
                seen[key] = pair
                self.places[(*path, key)] = pair.place
                yield key, pair
            elif not pair.merged:
                first = f" (first on line {seen[key].place.line})" if pair.place.line else ""
                raise pair.place.error(
                    f"duplicate key {shown(dotted((*path, key)))}{first}", "Keep one of them."
                )


def _check_version(pairs: tuple[Pair, ...]) -> None:
    """Before all else, since a newer file's keys would only look like mistakes."""
    for pair in pairs:
        text = pair.node.value
        number = isinstance(text, str) and fold(pair.key) == "version" and re.fullmatch(r"\d{1,9}", text)
        if number and int(number[0]) > VERSION:
            raise pair.place.error(
                f"this is a version {text} topology, and this pdctl reads version {VERSION}",
                f"Upgrade pdctl, or write `version: {VERSION}`.",
            )


def _is_bare(node: Node, *texts: str) -> bool:
    return not node.quoted and node.value in texts


def _is_scratch(pair: Pair) -> bool:
    """A top-level key that is there for an editor, or to hold an anchor, and is no misspelt setting."""
    holds_anchor = pair.node.anchored and not nearest(pair.key, Topology.model_fields)
    return holds_anchor or pair.key.lower().startswith(("x-", ".", "$schema"))


def _text(node: Node, path: KeyPath) -> str:
    if isinstance(node.value, str):
        return node.value
    found = "a list" if isinstance(node.value, list) else "a mapping"
    raise node.place.error(
        f"{dotted(path)} takes one value, not {found}", "Give one value. If it is text, quote it."
    )


def _options(annotation: Any) -> list[Any]:
    """The types that a union or an `Annotated` stands for."""
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in _options(member)]
    return [annotation]


def _choices(options: list[Any]) -> dict[str, Any]:
    literals = (option for option in options if get_origin(option) is Literal)
    return {str(choice): choice for literal in literals for choice in get_args(literal)}


def _choose(text: str, place: Place, choices: dict[str, Any], path: KeyPath, *, free: bool) -> Any:
    if (name := same(text, choices)) and not text.startswith("-"):
        return choices[name]
    if free:
        return text
    raise place.error(f"{dotted(path)}: {shown(text)} is not a valid choice", suggest(text, choices))
