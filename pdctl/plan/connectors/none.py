"""No connector: a unified engine."""

from collections.abc import Sequence

from pdctl.plan.connectors.base import KvConnector, Shapes
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import Transfer
from pdctl.topology.schema import Role


class NoConnector(KvConnector):
    name = "none"
    is_selectable = False
    transfers_kv = False
    has_leases = False

    @classmethod
    def set_up(cls, inputs: Inputs, shapes: Shapes, why: str, notes: Notes) -> KvConnector:
        return cls(Transfer(cls.name, "a unified engine computes its own KV cache"), {})

    def instance_config(self, role: Role, side_ports: Sequence[int]) -> None:
        return None
