"""Columns of counts and times, in the spellings of spreadsheets and locales.

A column is read as a whole, since one cell (1.234, 01/02/2024) often can't tell its own convention.
"""

import re
import warnings
from collections.abc import Sequence
from datetime import datetime, timezone

from dateutil import parser

from pdctl.topology.workload import MAX_TOKENS

_SPACING = re.compile(r"[\s'’_]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"\+?\d[\d.,]{0,40}([eE][+-]?\d{1,2})?")
_YEAR_FIRST = re.compile(r"\d{4}")
_HOURLESS = re.compile(r"\d\d:\d\d[.,]\d")  # how Excel shows, and then saves, a time with a fraction


class CellError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def are_numbers(cells: Sequence[str]) -> bool:
    """Most of them, so that one bad cell is reported as a bad number."""
    plain = [_SPACING.sub("", cell) for cell in cells[:50] if cell]
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in plain) >= len(plain)


def _decimal_mark(cells: Sequence[str]) -> str | None:
    """The mark that some cell shows to be the decimal one."""
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and _NUMBER.fullmatch(cell):
            if not _GROUPED.fullmatch(cell):
                return str(marks[-1])
            if len(marks) > 1:
                return "." if marks[0] == "," else ","
    return None


def _numbers(cells: Sequence[str], decimal_mark: str | None) -> list[float]:
    numbers = []
    for row, cell in enumerate(cells):
        whole, _, fraction = cell.partition(decimal_mark or " ")
        whole = re.sub("[.,]", "", whole) if _GROUPED.fullmatch(whole) else whole
        text = f"{whole}.{fraction}" if fraction else whole
        if not _NUMBER.fullmatch(text) or "," in text or text.count(".") > 1:
            raise CellError(row, "is not a number of 0 or more")
        numbers.append(float(text))
    return numbers


def read_counts(cells: Sequence[str]) -> list[int]:
    cells = [_SPACING.sub("", cell) for cell in cells]
    padded = all(cell.endswith((".000", ",000")) for cell in cells) and len(cells) > 1
    numbers = _numbers(cells, cells[0][-4] if padded else _decimal_mark(cells))
    for row, number in enumerate(numbers):
        if not number.is_integer() or number > MAX_TOKENS:
            raise CellError(row, f"is not a whole number of tokens, up to {MAX_TOKENS:,}")
    return [int(number) for number in numbers]


def read_numbers(cells: Sequence[str], *, may_be_european: bool) -> list[float]:
    cells = [_SPACING.sub("", cell) for cell in cells]
    mark = _decimal_mark(cells)
    if mark is None:
        for row, cell in enumerate(cells):
            if _GROUPED.fullmatch(cell) and ("," in cell or may_be_european):
                raise CellError(row, "could be thousands or a fraction: save it without separators")
    return _numbers(cells, mark or ".")


def _moment(row: int, cell: str, *, day_first: bool) -> float:
    if _HOURLESS.fullmatch(cell):
        raise CellError(row, "has lost its date and hour: format the column as yyyy-mm-dd hh:mm:ss.000")
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a zone's name is unknown, but only differences matter
                moment = parser.parse(cell[:100], dayfirst=day_first and not _YEAR_FIRST.match(cell))
        except (ValueError, ArithmeticError):
            raise CellError(row, "is not a date and time") from None
    if not re.search(r"\d[:Th]\d", cell):
        raise CellError(row, "has no time of day")
    try:
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError):
        raise CellError(row, "is not a date and time") from None


def read_dates(cells: Sequence[str]) -> list[float]:
    """Seconds, of which only the differences mean anything."""
    leading = [re.match(r"(\d\d?)[./-](\d\d?)[./-]", cell) for cell in cells]
    day_first = any(match and int(match[1]) > 12 for match in leading)
    month_first = any(match and int(match[2]) > 12 for match in leading)
    if not day_first and not month_first:
        days = [(row, match.groups()) for row, match in enumerate(leading) if match]
        for row, day in days:
            if day != days[0][1]:
                raise CellError(row, "could be day/month or month/day: write dates as yyyy-mm-dd")
    return [_moment(row, cell, day_first=day_first) for row, cell in enumerate(cells)]
