"""`--set a.b=c`: each becomes a small document, which is laid over the file."""

from typing import Any

from pdctl.errors import BadInputError
from pdctl.topology.document import MAX_DEPTH, Node, Pair, Place, parse
from pdctl.topology.spelling import fold, shown


def parse_override(setting: str) -> Node:
    key, equals, text = setting.partition("=")
    keys = [part.strip() for part in key.split(".")]
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise BadInputError(
            f"--set {shown(setting)} is not KEY=VALUE", "For example: --set decode.replicas=2"
        )
    place = Place(f"--set {key[:80]}")
    is_variable = len(keys) == 3 and fold(keys[1]) == "env"
    if text.startswith(("[", "{", '"', "'")) and not is_variable:
        return nest(keys, parse(text, place))
    return nest(keys, Node(place, text))


def nest(keys: list[str], node: Node) -> Node:
    for key in reversed(keys):
        node = Node(node.place, (Pair(key, node.place, node),))
    return node


def overlay(data: dict[str, Any], change: dict[str, Any], path: tuple[str | int, ...]) -> dict[str, Any]:
    """`data`, which stands at `path`, with `change` merged in. None removes a key."""
    merged = dict(data)
    # Inside the JSON that goes to vLLM, null is a value like any other.
    is_json = path[:2] == ("transfer", "connector") or (len(path) > 2 and path[1] == "args")
    for key, value in change.items():
        if isinstance(value, dict):
            old = merged.get(key)
            merged[key] = overlay(old if isinstance(old, dict) else {}, value, (*path, key))
        elif value is None and not is_json:
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged
