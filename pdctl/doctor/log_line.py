"""One record of a log."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class LogLine:
    text: str  # without its prefixes
    quiet: bool = False  # logged as a warning or below
    loud: bool = False  # logged as an error
    process: str = ""  # such as "Worker_TP1 pid=41"
    time: datetime | None = None  # as written: vLLM logs neither a year nor a zone
    log: str = ""  # the file, container or instance that it comes from
