"""Pattern matching with RE2, whose time is linear in the text whatever the pattern."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import re2  # type: ignore[import-untyped]

_OPTIONS = re2.Options()
_OPTIONS.case_sensitive = False
_OPTIONS.max_mem = 48 * 2**20  # for the automaton of all rules together


@cache
def _compiled(pattern: str) -> Any:
    return re2.compile(pattern, _OPTIONS)


def captures(pattern: str, text: str) -> dict[str, str] | None:
    """The named groups that took part in the first match, or None without a match."""
    match = _compiled(pattern).search(text)
    return {name: value for name, value in match.groupdict().items() if value} if match else None


def match_start(pattern: str, text: str) -> int:
    match = _compiled(pattern).search(text)
    return int(match.start()) if match else 0


class PatternSet:
    """Finds which of many patterns occur, in one pass."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = list(dict.fromkeys(patterns))
        self._set = re2.Set.SearchSet(_OPTIONS)
        for pattern in self.patterns:
            self._set.Add(f"(?m){pattern}")
        self._set.Compile()

    def found_in(self, text: str) -> list[str]:
        return [self.patterns[index] for index in self._set.Match(text) or ()]
