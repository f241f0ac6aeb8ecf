"""A raw config for a connector that pdctl does not know."""

from collections.abc import Mapping, Sequence

from pdctl.plan.connectors.base import KvConnector, Shapes
from pdctl.plan.connectors.nixl import Nixl
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.plan.result import Transfer
from pdctl.topology.schema import Role

_FOR_DEBUGGING = "is for debugging, and a long prompt kills decode: use `connector: tmpfs`"
_UNKNOWN = (
    "is not a connector that pdctl knows. Prefill must return a handle in `kv_transfer_params`, and decode "
    "must load the KV by that handle. `up` stops if there is none"
)
_WARNINGS = {
    **dict.fromkeys(("ExampleConnector", "SharedStorageConnector"), _FOR_DEBUGGING),
    "TmpfsConnector": "gets its folder, its code and its room only as `connector: tmpfs`",
    "MoRIIOConnector": "expects a proxy of its own, so `up` may find that no KV moves: use `connector: auto`",
    "DecodeBenchConnector": "fills the KV cache with dummy values, so `up` will find the answers wrong",
}


class Custom(Nixl):
    """It may use NIXL inside, so it gets NIXL's side channel and UCX's settings."""

    name = "custom"
    has_leases = False
    is_selectable = False
    handles_chunked_prefill = False
    counts_transfers = False
    uses_nixl = False

    @classmethod
    def set_up(cls, inputs: Inputs, shapes: Shapes, why: str, notes: Notes) -> KvConnector:
        raw = inputs.user.connectors.shared
        name, tls = raw["kv_connector"], inputs.topology.transfer.ucx_tls
        notes.warn(f"{name} {_WARNINGS.get(name, _UNKNOWN)}")
        transfer = Transfer(cls.name, f"the topology's {name}", ucx_tls=None if tls == "auto" else tls)
        return cls(transfer, raw, inputs.user.connectors.transfer_connectors)

    def env_defaults(self, inputs: Inputs, role: Role) -> Sequence[Default]:
        return ()

    @property
    def copies_blocks_once(self) -> bool:
        return _has_nixl_host_buffer(self.config)


def _has_nixl_host_buffer(config: object) -> bool:
    if isinstance(config, list):
        return any(map(_has_nixl_host_buffer, config))
    if not isinstance(config, Mapping):
        return False
    is_nixl = "Nixl" in str(config.get("kv_connector"))
    return (is_nixl and config.get("kv_buffer_device") == "cpu") or _has_nixl_host_buffer([*config.values()])
