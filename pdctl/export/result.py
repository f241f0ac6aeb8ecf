"""What an export gives: text for another system, and what its user should know."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Export:
    text: str
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
