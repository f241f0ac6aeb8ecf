"""Which prompt a prefill computes next: the one with least left to do, but the oldest never starves."""

from collections.abc import Mapping

OLDEST_EVERY = 4  # of so many steps, the oldest prompt gets one at least


class PromptOrder:
    def __init__(self) -> None:
        self._oldest: str | None = None
        self._passed_over = 0  # steps in a row in which it got less than half of the tokens

    def order(self, remaining: Mapping[str, int]) -> list[str]:
        """`remaining` has each prompt's tokens that are yet to be computed, the oldest first."""
        oldest = next(iter(remaining), None)
        if oldest != self._oldest:
            self._oldest, self._passed_over = oldest, 0
        is_due = self._passed_over >= OLDEST_EVERY - 1
        return sorted(remaining, key=lambda name: (not (is_due and name == oldest), remaining[name]))

    def record(self, scheduled: Mapping[str, int]) -> None:
        if total := sum(scheduled.values()):
            has_had_turn = 2 * scheduled.get(self._oldest or "", 0) >= total
            self._passed_over = 0 if has_had_turn else self._passed_over + 1
