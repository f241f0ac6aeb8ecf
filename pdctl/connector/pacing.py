"""How fast a decode's streams run: when they pause for prefill, and how much of a prompt one step may hold.

It imports neither torch nor vLLM.
"""

import json
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from . import LENDING_VARIABLE
from .lending import read_teams
from .token_gap import auto_gap, is_worth_a_pause, read_token_gap

_PROMPT_STRETCH = 2.5  # a step that holds a prompt may take so many steps of streams alone
_FEWEST_PROMPT_TOKENS = 16
_NEWEST_WEIGHT = 0.3  # in a running mean


@dataclass
class _Costs:
    """In seconds. Zero until they have been seen."""

    stream_step: float = 0.0  # a step with no prompt in it
    prompt_token: float = 0.0  # what a token of a prompt adds


class Pacer:
    """It learns what steps cost from those that have run."""

    def __init__(self) -> None:
        lending = json.loads(os.environ.get(LENDING_VARIABLE, "{}"))
        self._folder = Path(lending["path"]) if lending.get("role") == "decode" else None
        self._cpus = set(lending.get("cpus", ()))
        self._step_began = self._step_ended = 0.0
        # By whether a prefill is busy, since decode otherwise has that one's cores too.
        self._costs_when: dict[bool, _Costs] = defaultdict(_Costs)
        self._costs = self._costs_when[False]
        self._gap = 0.0  # zero unless a busy prefill could use this engine's cores

    def begin_step(self) -> None:
        self._look_at_peers()
        self._step_began = time.monotonic()

    def end_step(self, prompt_tokens: int) -> None:
        self._step_ended = time.monotonic()
        costs, seconds = self._costs, self._step_ended - self._step_began
        if not prompt_tokens:
            costs.stream_step = _mean(costs.stream_step, seconds)
        elif prompt_tokens >= _FEWEST_PROMPT_TOKENS and seconds > costs.stream_step > 0:
            costs.prompt_token = _mean(costs.prompt_token, (seconds - costs.stream_step) / prompt_tokens)

    def pause_left(self) -> float:
        """The seconds until the next step is due, if it is to end one gap after the last."""
        self._look_at_peers()
        return max(0.0, self._step_ended + self._gap - self._costs.stream_step - time.monotonic())

    def prompt_tokens(self, *, after_pause: bool) -> int:
        """The most that the step which has begun may hold beside streams."""
        costs = self._costs
        end = self._step_ended + (self._gap or _PROMPT_STRETCH * costs.stream_step)
        spare = end - self._step_began - costs.stream_step
        fewest = 0 if after_pause else _FEWEST_PROMPT_TOKENS
        return max(fewest, int(spare / costs.prompt_token) if costs.prompt_token else 0)

    def _look_at_peers(self) -> None:
        if self._folder is None:
            return
        busy = [team for team in read_teams(self._folder) if team.role == "prefill" and team.is_busy]
        self._costs, self._gap = self._costs_when[bool(busy)], 0.0
        gap = read_token_gap(self._folder) if busy else 0.0
        if any(is_worth_a_pause(gap, self._cpus.intersection(each.borrow_cpus), each.cpus) for each in busy):
            self._gap = auto_gap(self._costs.stream_step) if gap == "auto" else gap


def _mean(mean: float, newest: float) -> float:
    """One step that was held up, as by a frozen process, must not mislead for long."""
    return mean + _NEWEST_WEIGHT * (min(newest, 3 * mean) - mean) if mean else newest
