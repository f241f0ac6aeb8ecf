"""Names, values and YAML that Kubernetes reads as they were meant."""

import hashlib
import math
import re
from collections.abc import Iterable
from typing import Any

import yaml

from pdctl.units import GIB, MIB

Object = dict[str, Any]

_LONGEST_NAME = 40  # leaves room for a role, and for the hashes in a pod's name
# kubectl reads more words than PyYAML as numbers and booleans: `y`, `1e3`, `0o7`.
_PLAIN = re.compile(r"(?!(?i:y|n)$)(?:--?)?[A-Za-z/][\w./-]*", re.ASCII)


def object_name(name: str) -> str:
    """A name that a Service may have. One that had to change gets a hash, so that two never meet."""
    if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) and len(name) <= _LONGEST_NAME:
        return name
    stem = re.sub(r"[^a-z0-9]+", "-", name.lower())
    stem = (stem if stem[:1].isalpha() else f"pd-{stem}")[: _LONGEST_NAME - 7].rstrip("-")
    return f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def literal(text: str) -> str:
    """For a command or a variable, where the kubelet expands `$(NAME)` and `$$`."""
    return text.replace("$", "$$")


def quantity(size: int) -> str:
    return f"{size // GIB}Gi" if size % GIB == 0 else f"{math.ceil(size / MIB)}Mi"


def present(fields: Object) -> Object:
    """Without the fields that are unset or empty."""
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _ManifestDumper, text: str) -> yaml.Node:
    style = None if _PLAIN.fullmatch(text) else "'" if '"' in text and text.isprintable() else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_ManifestDumper.add_representer(str, _represent_text)


def dump(objects: Iterable[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_ManifestDumper, sort_keys=False, explicit_start=True, width=2**30)
