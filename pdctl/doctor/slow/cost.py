"""What a cause says about one engine."""

from typing import NamedTuple


class Cost(NamedTuple):
    slowdown: float  # the engine's part of a request takes so many times as long as it would without this
    evidence: str
    fix: str


class Unseen(NamedTuple):
    reason: str


Verdict = Cost | Unseen | None
