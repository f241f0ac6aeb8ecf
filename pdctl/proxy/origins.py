"""Origins as users write them, in the form that browsers send."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

FIX = "Write it as https://app.example.com or http://localhost:3000, with no path; `*` allows all."
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([\w.-]{1,253}|\[[\da-f:.]+\])(?::(\d{1,5}))?/?", re.ASCII)
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def parse_origins(texts: Iterable[str]) -> tuple[str, ...]:
    """Each text may list several, with commas or in JSON, as vLLM's flag does. Raises ValueError."""
    return tuple(dict.fromkeys(_origin(part.strip()) for text in texts for part in _parts(text)))


def _parts(text: str) -> list[str]:
    if text.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return list(map(str, json.loads(text)))
    return text.split(",")


def _origin(text: str) -> str:
    if text == "*":
        return text
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise ValueError(f"{text[:100]!r} is not an origin")
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + (f":{port}" if port not in (None, _DEFAULT_PORTS.get(scheme)) else "")
