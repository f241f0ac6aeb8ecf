"""Read /sys and /proc under any root. A file that is missing, forbidden or garbled reads as absent."""

import re
from pathlib import Path

from pdctl.units import parse_cpu_list

_MAX_BYTES = 16 * 2**20


def read(path: Path) -> str:
    content = b""
    try:
        with path.open("rb", buffering=0) as file:
            while len(content) < _MAX_BYTES and (chunk := file.read(max(4096, len(content)))):
                content += chunk
    except (OSError, ValueError):
        return ""
    return content.replace(b"\0", b"").decode(errors="replace").strip()  # some kernels end a file with NUL


def to_int(text: str, base: int = 10) -> int | None:
    try:
        return int(text[:40], base)
    except ValueError:
        return None


def read_int(path: Path, base: int = 10) -> int | None:
    return to_int(read(path), base)


def to_ids(text: str) -> frozenset[int]:
    try:
        return frozenset(parse_cpu_list(text))
    except ValueError:
        return frozenset()


def read_ids(folder: Path, *names: str) -> frozenset[int]:
    """The ids in the first of these files that has any. Old kernels have only the hex masks."""
    for name in names:
        text = read(folder / name)
        if name in ("thread_siblings", "core_siblings", "core_cpus", "package_cpus", "cpumap", "local_cpus"):
            ids = _mask_ids(text)
        else:
            ids = to_ids(text)
        if ids:
            return ids
    return frozenset()


def _mask_ids(text: str) -> frozenset[int]:
    if not re.fullmatch(r"[0-9a-fA-F,]{1,20000}", text):
        return frozenset()
    bits = bin(int("".join(word.zfill(8) for word in text.split(",")), 16))
    return frozenset(index for index, bit in enumerate(reversed(bits)) if bit == "1")


def read_fields(path: Path, separator: str = ":") -> dict[str, str]:
    """The `name: value` lines of a file. The first of each name wins."""
    fields: dict[str, str] = {}
    for line in read(path).splitlines():
        name, _, value = line.partition(separator)
        fields.setdefault(name.strip(), value.strip())
    return fields


def children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """The entries `cpu0`, `cpu1`... by their numbers, in order."""
    matches = ((re.fullmatch(prefix + "([0-9]{1,6})", path.name), path) for path in children(folder))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
