"""YAML as a tree that remembers its lines.

Scalars stay text here, and the schema gives them their types later. So YAML 1.1 never turns `010` into 8,
`no` into false or `1.10` into 1.1.
"""

import re
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml

from pdctl.errors import BadInputError

MAX_VALUES = 10_000
MAX_CHARACTERS = 2_000_000
MAX_DEPTH = 32

_IDS = re.compile(r"[0-9][0-9,-]*")
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq|merge)")


@dataclass(frozen=True)
class Place:
    """Where a value was written: a line of a file, or an option."""

    source: str
    line: int | None = None
    folder: Path = Path()  # relative paths start here

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"

    def error(self, message: str, fix: str = "") -> BadInputError:
        return BadInputError(f"{self}: {message}", fix)


@dataclass(frozen=True)
class Node:
    place: Place
    value: "str | list[Node] | tuple[Pair, ...]"
    quoted: bool = False
    anchored: bool = False


@dataclass(frozen=True)
class Pair:
    key: str
    place: Place
    node: Node
    merged: bool = False  # it came through `<<`, so an earlier pair with its key wins


def parse(text: str, origin: Place) -> Node:
    """The one document in `text`. An empty text is an empty scalar."""
    found = Node(origin, "")
    try:
        composer = _Composer(text, origin)
        while composer.check_node():
            node = _tree(cast(yaml.Node, composer.get_node()), text, origin, composer.anchored)
            if node.value != "" and found.value != "":
                raise node.place.error("a second document starts here", "Keep one topology in a file.")
            found = found if node.value == "" else node
        return found
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, origin) from None
    except yaml.reader.ReaderError as error:
        place = _at(origin, text.count("\n", 0, error.position))
        raise place.error("this line has a control character", "Save the file as plain text.") from None
    except (ValueError, OverflowError):
        raise origin.error("a \\U escape names no character", "Use single quotes around it.") from None


def _at(origin: Place, index: int) -> Place:
    return origin if origin.line is None else replace(origin, line=index + 1)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, origin: Place) -> BadInputError:
    problem = error.problem or ""
    mark = error.problem_mark
    # An open quote or bracket, or a key with no colon, is noticed only on a later line.
    if error.context_mark and re.search("flow (seq|map)|quoted scalar|simple key", error.context or ""):
        mark = error.context_mark
    index = mark.line if mark else 0
    place = _at(origin, index)
    if r"'\t'" in problem:
        return place.error("this line has a tab, which YAML does not allow here", "Use spaces instead.")
    if "'`'" in problem:
        fix = "Remove the Markdown backticks that came with the copied text."
    elif "escape" in problem:
        fix = "Use single quotes around text with a backslash."
    elif "mapping values" in problem and re.match(
        r"\s*[\w-]+:\S", "".join(text.split("\n")[index - 1 : index])
    ):
        return _at(origin, index - 1).error("a colon has no space after it", "Write `key: value`.")
    elif mark is error.context_mark:
        fix = "Write `key: value`, with a space after the colon, and close every quote and bracket."
    else:
        fix = "Check the indentation, and quote a value that has `: ` or starts with a sign."
    return place.error(f"this is not valid YAML: {problem}", fix)


class _Composer(yaml.BaseLoader):
    """Refuses tags, and text past the limits as soon as it gets there. An alias counts at its full size."""

    # So that only a scalar that says !!str has that tag.
    DEFAULT_SCALAR_TAG = ""  # type: ignore[misc]

    def __init__(self, text: str, origin: Place) -> None:
        super().__init__(text)
        self.anchored: set[yaml.Node] = set()
        self._origin = origin
        self._finished: dict[str, tuple[yaml.Node, int, int]] = {}  # by anchor, with values and characters
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        place, name = _at(self._origin, event.start_mark.line), event.anchor
        if isinstance(event, yaml.AliasEvent):
            self.get_event()  # type: ignore[no-untyped-call]
            if name not in self._finished:
                raise place.error(f"*{name} has no finished anchor before it", f"Define &{name} further up.")
            node, values, characters = self._finished[name]
            self._count(place, self._depth + _height(node), values, characters)
            # An alias is no anchor, and stands in a place of its own.
            alias = copy(node)
            alias.end_mark = event.end_mark
            return alias
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise place.error("YAML tags are not supported", "Remove the tag, or quote the value.")
        values, characters = self._values, self._characters
        self._count(place, self._depth, 1, len(getattr(event, "value", "")))
        event.anchor = None  # PyYAML would refuse a name that is used again, which YAML allows
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if name:
            self.anchored.add(node)
            self._finished[name] = node, self._values - values, self._characters - characters
        return node

    def _count(self, place: Place, depth: int, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if depth > MAX_DEPTH:
            raise place.error(f"values are nested more than {MAX_DEPTH} deep", "Flatten them.")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise place.error(
                f"this has over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters, counting aliases",
                "A topology is a few dozen lines: check that this is the right file.",
            )


def _height(node: yaml.Node) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 0
    children = node.value if isinstance(node, yaml.SequenceNode) else (value for _, value in node.value)
    return 1 + max(map(_height, children), default=0)


def _tree(node: yaml.Node, text: str, origin: Place, anchored: set[yaml.Node]) -> Node:
    place = _at(origin, node.start_mark.line)
    child = partial(_tree, text=text, origin=origin, anchored=anchored)
    if isinstance(node, yaml.ScalarNode):
        if re.search(r"[\x00\ud800-\udfff]", node.value):
            raise place.error("this value has a character that no process can be given", "Remove it.")
        return Node(place, node.value, bool(node.style) or node.tag.endswith(":str"), node in anchored)
    if isinstance(node, yaml.SequenceNode):
        return Node(place, list(map(child, node.value)), anchored=node in anchored)
    entries: list[tuple[Node, Node]] = []
    for left, right in node.value:
        key, value = child(left), child(right)
        has_colon = ":" in text[left.end_mark.index : right.end_mark.index]
        if has_colon or not isinstance(key.value, str) or ":" in key.value:
            entries.append((key, value))
        elif entries and _IDS.fullmatch(ids := f"{entries[-1][1].value},{key.value}"):
            # YAML reads the 8 in `{cpus: 0-3,8}` as a key of its own.
            entries[-1] = (entries[-1][0], replace(entries[-1][1], value=ids))
        else:
            raise key.place.error(
                "a word in {...} has no value",
                "Write `key: value`, quote a value that has commas, and fill in any placeholder.",
            )
    return Node(place, _pairs(entries), anchored=node in anchored)


def _pairs(entries: list[tuple[Node, Node]]) -> tuple[Pair, ...]:
    """A mapping's own pairs, then those that it merges in, in their order of precedence."""
    own, merged = [], []
    for key, node in entries:
        if not isinstance(key.value, str):
            raise key.place.error("a key must be a name", "Fill in any {{ placeholder }}, or quote it.")
        if key.value != "<<" or key.quoted:
            own.append(Pair(key.value, key.place, node))
            continue
        for source in node.value if isinstance(node.value, list) else [node]:
            if not isinstance(source.value, tuple):
                raise key.place.error("`<<` merges mappings only", "Write `<<: *anchor`.")
            merged += [replace(pair, merged=True) for pair in source.value]
    return (*own, *merged)
