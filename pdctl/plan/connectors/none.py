"""No transfer: a unified engine. It loads pdctl's connector only to keep KV on disk."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pdctl.plan.connectors.base import KvConnector, Shapes
from pdctl.plan.connectors.tmpfs import connector_config, disk_obstacle
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import DiskCache, Transfer
from pdctl.topology.schema import Role


class NoConnector(KvConnector):
    name = "none"
    is_selectable = False
    transfers_kv = False
    has_leases = False

    @classmethod
    def set_up(cls, inputs: Inputs, shapes: Shapes, why: str, notes: Notes) -> KvConnector:
        return cls(Transfer(cls.name, "a unified engine computes its own KV cache"), {})

    def disk_obstacle(self, inputs: Inputs, shapes: Shapes) -> str | None:
        if inputs.user.connectors.has_caches:
            return "the topology gives the engines a cache connector of its own"
        return disk_obstacle(inputs, shapes)

    def with_disk_cache(self, inputs: Inputs, cache: DiskCache) -> KvConnector:
        transfer = replace(self.transfer, kv_dir=inputs.kv_dir)
        loaded = replace(self, transfer=transfer, config=connector_config(inputs))
        return KvConnector.with_disk_cache(loaded, inputs, cache)

    def with_identity(self, digest: str) -> KvConnector:
        return self._with_extra(kv_identity=digest) if self.disk_cache else self

    def instance_config(self, role: Role, side_ports: Sequence[int]) -> dict[str, Any] | None:
        return {**self.config, "kv_role": "kv_consumer"} if self.disk_cache else None
