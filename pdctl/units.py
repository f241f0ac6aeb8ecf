"""Sizes and CPU lists, as people and the kernel write them."""

import re
from collections.abc import Iterable
from fractions import Fraction

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
MAX_CPU_ID = 65535

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(?:i|ib|b)?|b)", re.IGNORECASE)
_CPU_RANGE = re.compile(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?")


def parse_size(text: str) -> int:
    """Bytes in `40G`, `40 GiB`, `40Gi` or `40GB`. Every unit is binary, as memory sizes are."""
    match = _SIZE.fullmatch(" ".join(text.split()))
    if not match:
        raise ValueError(f"{text[:60]!r} is not a size with a unit, such as 40GiB or 512MiB")
    unit = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}[(match[2] or "").lower()]
    return int(Fraction(match[1]) * unit)


def format_size(size: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size:.0f} B"


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """The sorted ids in `0-3,8`. An empty text is an empty list, as in sysfs."""
    ranges = []
    for part in filter(None, (part.strip() for part in text.split(","))):
        match = _CPU_RANGE.fullmatch(part)
        if not match:
            raise ValueError(f"{text[:60]!r} is not a list of ids, such as 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last <= MAX_CPU_ID:
            raise ValueError(f"the range {part!r} must run upwards, and end at {MAX_CPU_ID} or below")
        ranges.append((first, last))
    ids: list[int] = []
    for first, last in sorted(ranges):
        ids += range(max(first, ids[-1] + 1) if ids else first, last + 1)
    return tuple(ids)


def format_cpu_list(ids: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(set(ids)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
