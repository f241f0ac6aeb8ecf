"""Drafts from a request's own tokens: what followed the last time that it ended as it does now.

A wrong draft costs a CPU real arithmetic. So a draft is never longer than the match behind it, which grows
while an answer copies, and a request whose drafts miss must show longer matches before it gets more.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

_WIDTH = array("i").itemsize


@dataclass
class NgramDrafter:
    """One request's."""

    shortest: int
    longest: int
    _misses: int = 0  # less the hits since; each doubles the match that a draft needs
    _draft: list[int] = field(default_factory=list)

    def draft(self, history: bytes, sampled: Sequence[int], limit: int) -> list[int]:
        """`history` has all its tokens as 32-bit integers, and ends with the last step's `sampled`."""
        self._score(sampled)
        needed = min(self.shortest << self._misses, self.longest)
        length, end = _longest_match(history, needed, self.longest) if limit > 0 else (0, 0)
        count = min(length, limit)
        following = array("i", history[end : end + count * _WIDTH]).tolist()
        self._draft = (following * count)[:count]  # a match near the end is a cycle, which goes on
        return self._draft

    def _score(self, sampled: Sequence[int]) -> None:
        if not self._draft:
            return
        accepted = len(sampled) - 1
        if 2 * accepted >= len(self._draft):
            self._misses = max(0, self._misses - 1)
        elif self.shortest << self._misses < self.longest:
            self._misses += 1


def _longest_match(history: bytes, shortest: int, longest: int) -> tuple[int, int]:
    """Its tokens, to within a half, and the byte at which it ends. Most steps take one failed search."""
    best, length = (0, 0), shortest
    while best[0] < longest and (end := _earlier_end(history, length * _WIDTH)):
        best, length = (length, end), min(2 * length, longest)
    return best


def _earlier_end(history: bytes, size: int) -> int:
    """Of the latest earlier copy of the last `size` bytes, or 0."""
    tail, stop = history[-size:], len(history) - _WIDTH
    while (start := history.rfind(tail, 0, stop)) >= 0:
        if start % _WIDTH == 0:
            return start + size
        stop = start + size - 1
    return 0
