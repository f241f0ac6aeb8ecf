"""Change single values in a topology file, and keep every other byte: comments, encoding and line ends."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from pdctl.errors import BadInputError
from pdctl.topology.dump import dump_topology
from pdctl.topology.schema import Topology
from pdctl.topology.spelling import fold

Keys = tuple[str, ...]


def edited(content: bytes, new: Topology, load: Callable[[bytes], Topology]) -> bytes | None:
    """The content that loads as `new`. None if no such edit gives that, as under an anchor or --set."""
    old = load(content)
    encoding = json.detect_encoding(content).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):  # so that the byte order mark stays in the text
        encoding += "-le" if content.startswith(codecs.BOM_UTF16_LE) else "-be"
    text = content.decode(encoding, errors="surrogateescape")
    before, after = _values(old), _values(new)
    changes = {keys: after.get(keys) for keys in {**before, **after} if before.get(keys) != after.get(keys)}
    if ("transfer", "ucx_tls") in changes:  # the loader takes it from the variable too
        changes |= {(section, "env", "UCX_TLS"): None for section in ("engine", *old.roles)}
    for keys, value in changes.items():
        text = _with_value(text, keys, value)
    result = text.encode(encoding, errors="surrogateescape")
    try:
        loaded = load(result)
    except BadInputError:
        return None
    return result if changes and (_values(loaded), [*loaded.roles]) == (after, [*new.roles]) else None


def _values(topology: Topology) -> dict[Keys, Any]:
    return dict(_leaves(yaml.safe_load(dump_topology(topology))))


def _leaves(data: Mapping[str, Any], path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in data.items():
        yield from _leaves(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]


def _with_value(text: str, keys: Keys, value: Any) -> str:
    """None removes the key."""
    # The same length, without what PyYAML refuses and the loader forgives.
    plain = re.sub("[\ud800-\udfff]", "?", text).replace("\xa0", " ")
    parent, node = None, next(yaml.compose_all(plain, yaml.BaseLoader), None)
    for depth, name in enumerate(keys):
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        pair = next((each for each in pairs if fold(str(each[0].value)) == fold(name)), None)
        if pair is None:
            return text if value is None else _inserted(text, parent, node, keys[depth:], value)
        parent, node = pair
    assert parent and node
    if value is None:
        head, tail = text[: parent.start_mark.index], re.sub(r"\A *,? *", "", text[_end(node) :])
        if re.search(r"[\r\n] *\Z", head) and (blank := re.match(r"\r\n?|\n|\Z", tail)):
            return head.rstrip(" ") + tail[blank.end() :]
        return head + tail
    return f"{text[: parent.end_mark.index]}: {_flow(value)}{text[_end(node) :]}"


def _end(node: yaml.Node) -> int:
    """A block's own end lies after the comments that follow it."""
    is_block = isinstance(node, yaml.SequenceNode) and not node.flow_style
    return _end(node.value[-1]) if is_block else int(node.end_mark.index)


def _flow(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=10_000).strip()[1:-1]


def _inserted(text: str, key: yaml.Node | None, section: yaml.Node | None, keys: Keys, value: Any) -> str:
    """First in the section, so that no key is parted from its comment. At the top level, last."""
    if isinstance(section, yaml.MappingNode) and section.flow_style:
        at = text.index("{", section.start_mark.index) + 1
        entry = f"{': {'.join(keys)}: {_flow(value)}{'}' * (len(keys) - 1)}"
        return f"{text[:at]}{entry}{', ' * bool(section.value)}{text[at:]}"
    line_end = re.compile(r"\r\n?|\n")
    newline = found[0] if (found := line_end.search(text)) else "\n"
    indent = key.start_mark.column + 2 if key else 0
    if isinstance(section, yaml.MappingNode):
        indent = section.value[0][0].start_mark.column
    lines = newline.join(f"{' ' * (indent + 2 * depth)}{name}:" for depth, name in enumerate(keys))
    after_key = line_end.search(text, key.end_mark.index) if key else None
    at = after_key.start() if after_key else len(text.rstrip("\r\n"))
    return f"{text[:at]}{newline}{lines} {_flow(value)}{text[at:]}"
