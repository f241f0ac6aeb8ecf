"""Lines of styled text, and short figures. No text is read as markup, or as a terminal's control."""

from collections.abc import Iterable
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

Line = list[Segment]


def text(words: str, style: str = "", width: int | None = None) -> Segment:
    """With a width, it is padded or cut to that. A negative one aligns it to the right."""
    if not words.isprintable():
        words = "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in words)
    if width is not None:
        room = abs(width) - cell_len(words)
        if room < 0:
            words = set_cell_size(words, abs(width) - 1) + "…" if width else ""
        else:
            words = " " * room + words if width < 0 else words + " " * room
    return Segment(words, Style.parse(style))


def length(line: Line) -> int:
    return Segment.get_line_length(line)


def fit(line: Line, width: int) -> Line:
    if length(line) > width > 0:
        return [*Segment.adjust_line_length(line, width - 1), text("…", "dim")]
    return Segment.adjust_line_length(line, width, Style.null())


def spread(left: Line, right: Line, width: int) -> Line:
    """The right part is left out where there is no room for it."""
    room = width - length(left) - length(right)
    return [*left, text(" " * room), *right] if room >= 2 else left


def beside(left: Iterable[Line], right: Iterable[Line], width: int) -> list[Line]:
    return [[*fit(one or [], width), text("  "), *(other or [])] for one, other in zip_longest(left, right)]


def amount(value: float) -> str:
    """In five cells at most."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.{int(value < 99.95 * size)}f}{unit}"
    return f"{value:.1f}" if 0 < value < 9.95 and isinstance(value, float) else f"{value:.0f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{int(seconds < 0.00995)}f} ms"
    for limit, size, unit in ((120, 1, "s"), (7200, 60, "min"), (172_800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / size:.{int(seconds < 9.95 * size)}f} {unit}"
    return f"{seconds / 86_400:.0f} d"
