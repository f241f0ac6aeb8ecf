"""The rules for `lending.token_gap`. The planner reads them too, so they need nothing of Linux."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

TokenGap = float | Literal["auto"]  # in seconds
GAP_FILE = "token-gap"  # in the KV folder, so that a change needs no restart. Without it, the gap is `auto`.

READER_GAP = 0.15  # about 300 words a minute, which few readers reach
_LEAST_STRETCH, _MOST_STRETCH = 2, 4  # decode then lends a half to three quarters of its time
LONGEST_AUTO_GAP = 0.4

# A team that is less than this many times its own cores would share them too unevenly.
_EVEN_ENOUGH = 1.8


def can_double(own: int, lendable: int) -> bool:
    """Whether a team may keep a second thread on each of its cores, ready for the lendable ones."""
    return own + lendable >= _EVEN_ENOUGH * own


def auto_gap(step: float) -> float:
    """For a decode whose step takes so long."""
    return min(max(READER_GAP, _LEAST_STRETCH * step), _MOST_STRETCH * step, LONGEST_AUTO_GAP)


def is_worth_a_pause(gap: TokenGap, lent: Collection[int], prefill_cpus: Collection[int]) -> bool:
    """A prefill that can't run two threads a core gains too little from cores that come and go."""
    return can_double(len(prefill_cpus), len(lent)) if gap == "auto" else bool(gap and lent)


def read_token_gap(folder: Path) -> TokenGap:
    with suppress(OSError, ValueError):
        return float((folder / GAP_FILE).read_text())
    return "auto"
