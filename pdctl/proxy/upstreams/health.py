"""Whether an engine takes work: its states, the events that change them, and every transition.

    In ──a 5xx──► OnTrial ──the trial passes──► In
    In or OnTrial ──any other failure──► Out ──Admitted──► In

Only the table calls `Health.on`. Other code reads `State`'s fields and never asks for its class, so a new
state is a subclass and its transitions, all in this file.
"""

import asyncio
from dataclasses import dataclass, replace
from typing import ClassVar

from pdctl.proxy.wire.errors import UpstreamError, UpstreamFault

COMEBACK_SECONDS = 3


@dataclass(frozen=True)
class State:
    takes_work: ClassVar[bool] = True
    is_out: ClassVar[bool] = False  # only the supervisor or the health checker can let it in again

    reason: str = ""
    trial: asyncio.Task[bool] | None = None  # after a 5xx: whether it still computes anything
    needs_trial: bool = False  # it failed at real work, so a good /health proves nothing
    expected_back: float = 0  # until then, it is worth waiting for


class In(State):
    pass


class OnTrial(State):
    """A 5xx may be the request's own fault, and one bad request must not take every engine out."""


class Out(State):
    takes_work, is_out = False, True


@dataclass(frozen=True)
class Failed:
    """A request failed on it."""

    error: UpstreamError
    headers: bytes  # the request's, whose API key a trial needs too


@dataclass(frozen=True)
class Ejected:
    reason: str
    needs_trial: bool = False
    may_return: bool = False  # in a moment


@dataclass(frozen=True)
class TrialBegan:
    trial: asyncio.Task[bool]


@dataclass(frozen=True)
class TrialEnded:
    trial: asyncio.Task[bool] | None
    problem: str  # empty if it passed


@dataclass(frozen=True)
class Drained:
    is_draining: bool  # False calls a drain off


class Admitted:
    pass


Event = Failed | Ejected | TrialBegan | TrialEnded | Drained | Admitted


class Health:
    def __init__(self, now: float) -> None:
        self.state: State = In()
        self.is_draining = False  # it finishes its work, and is then stopped on purpose
        self.draining_since = 0.0
        self.admitted_at = now
        self.failed_at = 0.0  # when it last failed a request that had reached it
        self.trial_headers = b""

    @property
    def is_usable(self) -> bool:
        return self.state.takes_work and not self.is_draining

    def on(self, event: Event, now: float) -> None:
        state = self.state
        match event:
            case Failed(error, headers):
                fault = error.fault
                if fault is not UpstreamFault.UNREACHABLE:
                    self.failed_at = now
                if fault in (UpstreamFault.SILENT, UpstreamFault.ERROR):
                    self.trial_headers = headers
                if fault is not UpstreamFault.ERROR:
                    may_return = fault is UpstreamFault.LOST and not self.is_draining
                    self.on(Ejected(str(error), fault is UpstreamFault.SILENT, may_return), now)
            case Ejected(_, needs_trial) if state.is_out:
                self.state = replace(state, needs_trial=state.needs_trial or needs_trial)
            case Ejected(reason, needs_trial, may_return):
                expected_back = now + COMEBACK_SECONDS if may_return else 0
                self.state = Out(reason, state.trial, state.needs_trial or needs_trial, expected_back)
            case TrialBegan(trial):
                self.state = replace(state if state.is_out else OnTrial(), trial=trial, needs_trial=True)
            case TrialEnded(trial) if trial is not state.trial:
                pass  # it was let in again meanwhile
            case TrialEnded(_, ""):
                self.state = replace(state, trial=None) if state.is_out else In()
            case TrialEnded(_, problem):
                self.on(Ejected(problem), now)
            case Drained(is_draining):
                if not self.is_draining:
                    self.draining_since = now
                self.is_draining = is_draining
            case Admitted():
                self.state, self.admitted_at = In(), now
