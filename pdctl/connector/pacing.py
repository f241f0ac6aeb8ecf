"""How fast a decode's streams run: when they pause for prefill, and how much of a prompt one step may hold.

It imports neither torch nor vLLM.
"""

import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from . import LENDING_VARIABLE
from .lending import can_double, read_teams

TokenGap = float | Literal["auto"]  # in seconds
GAP_FILE = "token-gap"  # in the KV folder, so that a change needs no restart. Without it, the gap is `auto`.

READER_GAP = 0.15  # about 300 words a minute, which few readers reach
_LEAST_STRETCH, _MOST_STRETCH = 2, 4  # decode then lends a half to three quarters of its time
LONGEST_AUTO_GAP = 0.5

_PROMPT_STRETCH = 2.5  # a step that holds a prompt may take so many steps of streams alone
_FEWEST_PROMPT_TOKENS = 16
_NEWEST_WEIGHT = 0.3  # in a running mean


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


class Pacer:
    """It learns what steps cost from those that have run."""

    def __init__(self) -> None:
        lending = json.loads(os.environ.get(LENDING_VARIABLE, "{}"))
        self._folder = Path(lending["path"]) if lending.get("role") == "decode" else None
        self._cpus = set(lending.get("cpus", ()))
        self._step_began = 0.0
        self._stream_step = 0.0  # the seconds of a step with no prompt in it
        self._prompt_token = 0.0  # those that a token of a prompt adds

    def begin_step(self) -> None:
        self._step_began = time.monotonic()

    def end_step(self, prompt_tokens: int) -> None:
        seconds = time.monotonic() - self._step_began
        if not prompt_tokens:
            self._stream_step = _mean(self._stream_step, seconds)
        elif prompt_tokens >= _FEWEST_PROMPT_TOKENS and seconds > self._stream_step > 0:
            self._prompt_token = _mean(self._prompt_token, (seconds - self._stream_step) / prompt_tokens)

    def pause_left(self) -> float:
        """The seconds until the streams' next step is due."""
        return max(0.0, self._step_began + self._gap() - time.monotonic())

    def prompt_tokens(self) -> int:
        """The most that the next step may hold beside streams."""
        spare = max(_PROMPT_STRETCH * self._stream_step, self._gap()) - self._stream_step
        return max(_FEWEST_PROMPT_TOKENS, int(spare / self._prompt_token) if self._prompt_token else 0)

    def _gap(self) -> float:
        """Zero unless a busy prefill could use this engine's cores."""
        if self._folder is None:
            return 0.0
        gap = read_token_gap(self._folder)
        busy = (team for team in read_teams(self._folder) if team.role == "prefill" and team.is_busy)
        if not any(
            is_worth_a_pause(gap, self._cpus.intersection(each.borrow_cpus), each.cpus) for each in busy
        ):
            return 0.0
        return auto_gap(self._stream_step) if gap == "auto" else gap


def _mean(mean: float, newest: float) -> float:
    """One step that was held up, as by a frozen process, must not mislead for long."""
    return mean + _NEWEST_WEIGHT * (min(newest, 3 * mean) - mean) if mean else newest
