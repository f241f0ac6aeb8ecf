"""Pattern matching with RE2, whose time is linear in the text whatever the pattern."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, cast

import re2  # type: ignore[import-untyped]

_OPTIONS = re2.Options()
_OPTIONS.case_sensitive = False
_OPTIONS.max_mem = 48 * 2**20  # for the automaton of all rules together


@cache
def _compiled(pattern: str) -> Any:
    return re2.compile(pattern, _OPTIONS)


def search(pattern: str, text: str) -> re.Match[str] | None:
    """RE2's match has the methods of Python's."""
    return cast(re.Match[str] | None, _compiled(pattern).search(text))


def named_values(pattern: str, match: re.Match[str]) -> dict[str, str]:
    """Where alternatives share a name, RE2's `groupdict` has only the first one's. Every group has a name."""
    names = re.findall(r"\(\?P<(\w+)>", pattern)
    return {name: value for name, value in zip(names, match.groups(), strict=False) if value}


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
