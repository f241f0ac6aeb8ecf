"""Conditions that a pattern can't express. Each function is named after its rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pdctl.doctor.facts import Facts
from pdctl.doctor.log_timeline import Timeline


@dataclass(frozen=True)
class Seen:
    evidence: str
    values: Mapping[str, str] = field(default_factory=dict)  # for the rule's sentences and commands
    certain: bool = True  # if not, an error is only a warning, until the log bears it out
    timeline: Timeline | None = None  # the log that shows it, and where
    position: int = -1


Check = Callable[[Facts], Seen | None]
CHECKS: dict[str, Check] = {}


def check(function: Check) -> Check:
    CHECKS[function.__name__.replace("_", "-")] = function
    return function
