"""vllm-ascend's Mooncake connector."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pdctl.engine.flag_values import merged
from pdctl.errors import BadInputError
from pdctl.plan.connectors.base import (
    RECOMPUTE_FAILED_LOADS,
    KvConnector,
    Shapes,
    UnusableError,
    way_back_to_auto,
)
from pdctl.plan.inputs.raw_connectors import EXTRA, KV_ROLES
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import Transfer
from pdctl.plan.shape import RoleShape
from pdctl.topology.limits import own_engines
from pdctl.topology.schema import Role


class Mooncake(KvConnector):
    name = "mooncake"
    fixes_parallel_sizes = True  # each engine's config names both
    proxy_protocol = "mooncake"
    # Ascend's transport takes random ports from 20000 up, a thousand for each of up to 16 NPUs.
    side_ports: ClassVar[Mapping[Role, int]] = {"prefill": 36000, "decode": 36500}
    pod_side_port = 61000  # also above the kernel's ephemeral ports
    node_files = ("/etc/hccn.conf",)

    @classmethod
    def set_up(cls, inputs: Inputs, shapes: Shapes, why: str, notes: Notes) -> KvConnector:
        if inputs.platform.name != "ascend":
            raise UnusableError(
                "this Mooncake connector is for Ascend; vLLM's own needs another kind of proxy",
                way_back_to_auto(inputs),
            )
        if shapes["prefill"].tensor_parallel < shapes["decode"].tensor_parallel:
            raise BadInputError(
                "Mooncake on Ascend needs prefill's tensor-parallel size to be at least decode's",
                "Give both roles the same `tensor_parallel`.",
            )
        own = inputs.user.connectors.transfer_connectors
        for given in own.values():
            _check_raw(given, shapes)
        # It reports the failed blocks of a model's first kind of layer only.
        is_hybrid = inputs.model.has_state_layers or inputs.model.sliding_window
        config = {
            "kv_connector": "MooncakeConnectorV1",
            **({} if is_hybrid else RECOMPUTE_FAILED_LOADS),
            "kv_connector_extra_config": {role: _sizes(shape) for role, shape in shapes.items()},
        }
        return cls(
            Transfer(cls.name, "vllm-ascend's connector for NPUs"),
            merged(config, inputs.user.connectors.shared),
            own,
        )

    def first_side_port(self, role: Role) -> int:
        return int(self.role_configs[role].get("kv_port") or self.side_ports[role])

    def side_port_count(self, shape: RoleShape) -> int:
        return shape.engine_ranks

    def role_env(self, inputs: Inputs, role: Role) -> dict[str, str]:
        return {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(inputs.lease_seconds)}

    def instance_config(self, role: Role, side_ports: Sequence[int]) -> dict[str, Any]:
        config = super().instance_config(role, side_ports) or {}
        # As kv_both, it would start no sender.
        return {**config, "kv_role": KV_ROLES[role], "kv_port": side_ports[0]}


def _sizes(shape: RoleShape) -> dict[str, int]:
    return {"dp_size": shape.data_parallel, "tp_size": shape.tensor_parallel}


def _check_raw(raw: Mapping[str, Any], shapes: Shapes) -> None:
    port = str(raw.get("kv_port") or 1)
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise BadInputError("the connector's `kv_port` is not a port", "Remove it: each engine gets its own.")
    for role, shape in shapes.items():
        sizes = raw.get(EXTRA, {}).get(role, {})
        planned = {**_sizes(shape), "pp_size": 1}
        if not isinstance(sizes, Mapping) or any(sizes.get(key, n) != n for key, n in planned.items()):
            raise BadInputError(
                f"the connector's sizes for {role} are not the plan's: tp_size {shape.tensor_parallel} and "
                f"dp_size {shape.data_parallel}, with no pipeline parallelism",
                f"Remove `prefill` and `decode` from {EXTRA}: pdctl fills them in from `tensor_parallel` and "
                "`data_parallel`. "
                f"For another kind of parallelism, {own_engines(platform='ascend')}.",
            )
