"""No connector: a unified engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from pdctl.plan.connectors.base import KvConnector, Ranks
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import Transfer
from pdctl.topology.schema import Role


class NoConnector(KvConnector):
    name = "none"
    is_selectable = False
    transfers_kv = False
    has_leases = False

    @classmethod
    def set_up(
        cls, inputs: PlanInputs, ranks: Ranks, raw: Mapping[str, Any], why: str, notes: Notes
    ) -> KvConnector:
        return cls(Transfer(cls.name, "a unified engine computes its own KV cache"), {})

    def instance_config(self, role: Role, side_ports: Sequence[int]) -> None:
        return None
