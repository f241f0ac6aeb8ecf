"""What the reconciler is told."""

from dataclasses import dataclass, field

from pdctl.errors import PdctlError
from pdctl.plan.command.adapters import Adapter
from pdctl.plan.result import Plan
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.messages import ProxyReport
from pdctl.runtime.reconciler.actions import SendTable
from pdctl.runtime.reconciler.room import Room


@dataclass(frozen=True)
class Event:
    at: float = field(default=0.0, kw_only=True)  # seconds on a monotonic clock


@dataclass(frozen=True)
class Tick(Event):
    """Time has passed. The totals are over all running engines."""

    transfer_bytes: float = 0
    failed_loads: float = 0
    pools: int = 0  # files in the tmpfs connector's folder


@dataclass(frozen=True)
class ProcessEvent(Event):
    """It names one start of an engine or proxy, so that a late event is dropped."""

    generation: int


@dataclass(frozen=True)
class EngineProgressed(ProcessEvent):
    activity: str  # such as "loading weights"


class ProcessStarted(ProcessEvent):
    """An engine answers its health check, which proves nothing yet. A proxy takes clients."""


@dataclass(frozen=True)
class ProcessFailed(ProcessEvent):
    """It has exited, or is frozen."""

    error: PdctlError


@dataclass(frozen=True)
class FilesChanged(ProcessEvent):
    """The engine can't be what its plan describes, since files that the plan names were replaced."""

    files: tuple[str, ...]
    stale: Plan
    plan: Plan  # of the same topology, for the files as they are now
    room: Room = field(default_factory=Room)


@dataclass(frozen=True)
class ProcessStopped(ProcessEvent):
    """Its processes, files and memory are gone."""

    diagnosis: PdctlError | None = None


@dataclass(frozen=True)
class CanaryEnded(Event):
    generations: tuple[int, ...]
    error: PdctlError | None = None


@dataclass(frozen=True)
class AdapterChanged(ProcessEvent):
    adapter: Adapter
    error: PdctlError | None = None  # if so, it is as it was


@dataclass(frozen=True)
class SplitMeasured(ProcessEvent):
    min_split_tokens: int | None  # None if the measurement failed


@dataclass(frozen=True)
class ProxiesReported(Event):
    sent: SendTable  # what every living proxy had when it gave its report
    report: ProxyReport  # their sum


@dataclass(frozen=True)
class HealthChecked(Event):
    error: PdctlError | None = None


@dataclass(frozen=True)
class RestartRequested(Event):
    command: int  # tells the answer's way back
    target: str | None = None  # an instance, a role or "proxy"; None for every engine
    timeout: float | None = None  # the longest that an engine drains


@dataclass(frozen=True)
class KeysRead(Event):
    """It comes before each reload, and holds whatever becomes of that."""

    keys: dict[str, str] = field(repr=False)
    file: str | None = None  # given by `pdctl keys`, which changes nothing else, so added keys need not wait


@dataclass(frozen=True)
class ReloadRequested(Event):
    command: int
    timeout: float | None = None


@dataclass(frozen=True)
class ClientLeft(Event):
    """Nobody waits for the command any more. Its change goes on."""

    command: int


@dataclass(frozen=True)
class LoadEvent(Event):
    """It names the command that asked, so that the result of an overtaken load is dropped."""

    command: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class PlanLoaded(LoadEvent):
    plan: Plan
    credentials: Credentials = field(default_factory=Credentials)
    differences: tuple[str, ...] = ()
    room: Room = field(default_factory=Room)


@dataclass(frozen=True)
class PlanRefused(LoadEvent):
    error: PdctlError


@dataclass(frozen=True)
class StopRequested(Event):
    at_once: bool = False
