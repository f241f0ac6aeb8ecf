"""What `up` hands to the supervisor."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pdctl.plan.result import Instance, Plan
from pdctl.proxy.credentials import Credentials
from pdctl.runtime.inputs import Inputs
from pdctl.runtime.status import InstanceStatus
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.system import ports
from pdctl.topology.load import load_topology
from pdctl.topology.schema import Topology

Report = Callable[[str], None]


@dataclass(frozen=True)
class Source:
    """Where a topology comes from, so that `reload` can read it again."""

    path: str | None
    model: str | None
    overrides: tuple[str, ...]

    @classmethod
    def of(
        cls, path: str | None, model: str | None, overrides: Sequence[str], python: str | None
    ) -> "Source":
        engine = [f"engine.python={json.dumps(python, ensure_ascii=False)}"] if python else []
        return cls(path, model, (*overrides, *engine))

    def load(self) -> Topology:
        return load_topology(self.path, self.model, self.overrides)


@dataclass(frozen=True)
class Handoff:
    inputs: Inputs
    plan: Plan
    record: Record
    source: Source | None
    listener: int  # an inherited descriptor
    reservations: ports.Reservations
    credentials: Credentials


def describe(instance: Instance) -> InstanceStatus:
    placement = list(instance.cpus), list(instance.memory_nodes), list(instance.devices)
    return InstanceStatus(
        instance.name, instance.role, instance.url, *placement, borrow_cpus=list(instance.borrow_cpus)
    )


def ports_of(plan: Plan) -> list[int]:
    return [plan.proxy.port, *(port for each in plan.instances for port in (each.port, *each.side_ports))]
