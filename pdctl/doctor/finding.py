"""What doctor reports."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]
Status = Literal["suspected", "confirmed", "dropped"]


@dataclass(frozen=True)
class Finding:
    id: str  # the rule's, for `pdctl doctor --explain`
    severity: Severity
    summary: str
    evidence: str
    cause: str
    fix: str  # advice, then the commands
    commands: tuple[str, ...] = ()  # those in `fix` that can be pasted as they are
    family: str = ""
    consequences: tuple[str, ...] = ()  # errors that only follow from this one
    probe: str = ""  # the test that would confirm or drop it, such as `import torchvision`
    probe_command: str = ""  # runs that test, where doctor could not
    probe_result: str = ""  # what the test showed
    status: Status = "suspected"
