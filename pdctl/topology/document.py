"""YAML as a tree that remembers its lines.

Scalars stay text here, and the schema gives them their types later. So YAML 1.1 never turns `010` into 8,
`no` into false or `1.10` into 1.1.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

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

    def error(self, message: str, fix: str = "") -> BadInputError:
        where = self.source if self.line is None else f"{self.source}:{self.line}"
        return BadInputError(f"{where}: {message}", fix)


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
    builder = _Builder(text, origin)
    try:
        return builder.document()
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


class _Builder:
    """Builds the tree from the parser's events, counting aliases at their full size as it goes."""

    def __init__(self, text: str, origin: Place) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(text, Loader=yaml.SafeLoader)
        self._text = text
        self._origin = origin
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._values = self._characters = 0

    def document(self) -> Node:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 0)
                if node.value != "" and found:
                    raise node.place.error("a second document starts here", "Keep one topology in a file.")
                if node.value != "":
                    found = node
        return found or Node(self._origin, "")

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        place = _at(self._origin, event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        tag = getattr(event, "tag", None)
        if tag and not _STANDARD_TAG.fullmatch(tag):
            raise place.error("YAML tags are not supported", "Remove the tag, or quote the value.")
        values, characters = self._values, self._characters
        self._count(place, depth, 1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            if re.search(r"[\x00\ud800-\udfff]", event.value):
                raise place.error("this value has a character that no process can be given", "Remove it.")
            node = Node(place, event.value, quoted=bool(event.style) or str(tag).endswith(":str"))
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(place, list(self._children(depth)))
        else:
            node = Node(place, _pairs(self._keys_and_values(depth)))
        if not event.anchor:
            return node
        self._anchors[event.anchor] = (node, self._values - values, self._characters - characters)
        return replace(node, anchored=True)

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _keys_and_values(self, depth: int) -> list[tuple[Node, Node]]:
        entries: list[tuple[Node, Node]] = []
        while not isinstance(key_event := next(self._events), yaml.MappingEndEvent):
            key = self._node(key_event, depth + 1)
            event = next(self._events)
            value = self._node(event, depth + 1)
            assert key_event.end_mark and event.end_mark
            has_colon = ":" in self._text[key_event.end_mark.index : event.end_mark.index]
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
        return entries

    def _alias(self, name: str, place: Place, depth: int) -> Node:
        if name not in self._anchors:
            raise place.error(f"*{name} has no finished anchor before it", f"Define &{name} further up.")
        node, values, characters = self._anchors[name]
        self._count(place, depth + _height(node), values, characters)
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


def _height(node: Node) -> int:
    if isinstance(node.value, str):
        return 0
    return 1 + max((_height(item.node if isinstance(item, Pair) else item) for item in node.value), default=0)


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
