"""The `clients` setting: each client's weight and limits, by its key's name."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from pdctl.proxy.key_file import MAX_NAME, is_generated

DEFAULT_CLIENT = "default"
MAX_WARNINGS = 5
RANGES = {
    "weight": (0.001, 1000),
    "requests_per_minute": (1, 10**12),
    "tokens_per_minute": (1, 10**12),
    "max_active": (1, 10**6),
}
FIX = f"Give each key's name, or `{DEFAULT_CLIENT}`, any of {', '.join(RANGES)}. Leave out what has no limit."

Entries = dict[str, dict[str, Any]]


class Limits(NamedTuple):
    """0 is no limit."""

    weight: float = 1
    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    max_active: int = 0


def parse_clients(value: object) -> Entries:
    """Raises ValueError. Numbers may be text, as they are in a topology."""
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping from names to their limits")
    return {name: _entry(name, entry) for name, entry in value.items()}


def unknown_clients(entries: Entries | None, names: Collection[str]) -> list[str]:
    """Only warnings, so that they never hold up a key's revocation."""
    unknown = sorted(set(entries or ()) - {DEFAULT_CLIENT, *names})
    warnings = []
    for name in unknown[:MAX_WARNINGS]:
        close = get_close_matches(name, list(names), 1)
        fix = f"Did you mean {_shown(close[0])}?" if close else "Add a key with that name, or remove it."
        warnings.append(f"`clients` has {_shown(name)}, but no API key has that name. {fix}")
    if len(unknown) > MAX_WARNINGS:
        warnings.append(f"`clients` has {len(unknown) - MAX_WARNINGS:,} more names that no API key has")
    return warnings


def _entry(name: str, entry: object) -> dict[str, Any]:
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise ValueError(f"a client's name has 1 to {MAX_NAME} printable characters")
    if not isinstance(entry, Mapping):
        raise ValueError(f"{_shown(name)} needs a mapping, such as {{weight: 2}}")
    limits = {}
    for key, value in entry.items():
        if (field := key.replace("-", "_")) not in RANGES:
            raise ValueError(f"{_shown(name)} has the unknown key {_shown(key)}")
        if value is not None:
            limits[field] = _number(name, field, value)
    return limits


def _number(name: str, field: str, value: object) -> float:
    (least, most), is_whole = RANGES[field], field != "weight"
    if is_whole and (small := re.fullmatch(r"(\d{1,3})\.000", str(value))):
        raise ValueError(f"the {field} of {_shown(name)} is ambiguous: write {small[1]} or {small[1]}000")
    try:
        number = float(str(value))
    except ValueError:
        number = 0
    if not least <= number <= most or (is_whole and number % 1):
        kind = "a whole number" if is_whole else "a number"
        raise ValueError(f"the {field} of {_shown(name)} must be {kind} from {least} to {most:,}")
    return number if number % 1 else int(number)


def _shown(name: str) -> str:
    return "an entry that looks like a key" if is_generated(name) else repr(name[:MAX_NAME])
