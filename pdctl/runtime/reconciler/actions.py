"""What the reconciler asks for. The supervisor carries each out, and tells it the result as an event."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pdctl.errors import PdctlError
from pdctl.plan.command.adapters import Adapter
from pdctl.plan.result import Instance
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.messages import EngineTable


class Action:
    pass


@dataclass(frozen=True)
class StartEngine(Action):
    """Gives ProcessStarted or FilesChanged, and ProcessFailed at any time."""

    generation: int
    instance: Instance


@dataclass(frozen=True)
class StopEngine(Action):
    """Gives ProcessStopped. It cancels the engine's canaries, and waits until the proxy has let go of it."""

    generation: int
    diagnose: PdctlError | None = None  # a failure that the engine's log may explain


@dataclass(frozen=True)
class RunCanary(Action):
    """Gives CanaryEnded."""

    generations: tuple[int, ...]  # one engine, or a prefill and a decode
    crosses_step: bool = False  # adds a prompt that takes prefill more than one step
    delay: float = 0


@dataclass(frozen=True)
class ChangeAdapter(Action):
    """Load and prove it, or else unload it. Gives AdapterChanged."""

    generation: int
    adapter: Adapter
    loads: bool


@dataclass(frozen=True)
class MeasureSplit(Action):
    """Gives SplitMeasured."""

    generation: int


@dataclass(frozen=True)
class ProxyConfig:
    """All that a proxy is started with. It reads no file, so it can always be started again."""

    settings: Mapping[str, Any]
    cpus: tuple[int, ...]
    credentials: Credentials


@dataclass(frozen=True)
class StartProxy(Action):
    """Gives ProcessStarted, and ProcessFailed at any time."""

    generation: int
    config: ProxyConfig


@dataclass(frozen=True)
class DismissProxy(Action):
    """The proxy stops accepting, and exits after its last answer."""

    generation: int


@dataclass(frozen=True)
class StopProxy(Action):
    """Gives ProcessStopped."""

    generation: int


@dataclass(frozen=True)
class SendTable(Action):
    """To every living proxy. Gives ProxiesReported."""

    table: EngineTable
    refuses_requests: bool = False
    config: ProxyConfig | None = None  # its settings and credentials change while a proxy runs


class CheckHealth(Action):
    """Ask the proxy as a client would. Gives HealthChecked."""


@dataclass(frozen=True)
class LoadPlan(Action):
    """Read the topology and the key again, and fetch what they name. Gives PlanLoaded or PlanRefused."""

    command: int
    adapters: frozenset[Adapter] = frozenset()  # all that the running engines have ever loaded


@dataclass(frozen=True)
class Say(Action):
    """For the log, `status`, and the command that waits for a rollout."""

    text: str


@dataclass(frozen=True)
class EndCommand(Action):
    """End a restart or reload command."""

    command: int
    error: PdctlError | None = None
