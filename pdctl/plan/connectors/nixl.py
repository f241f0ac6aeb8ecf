"""vLLM's NixlConnector, over UCX."""

from collections.abc import Mapping, Sequence
from typing import Any

from pdctl.engine.environment import Engine
from pdctl.errors import BadInputError
from pdctl.plan.connectors.base import (
    RECOMPUTE_FAILED_LOADS,
    KvConnector,
    Shapes,
    UnusableError,
    way_back_to_auto,
)
from pdctl.plan.connectors.ucx import UcxRoute, choose_route
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.plan.result import Transfer
from pdctl.plan.shape import RoleShape
from pdctl.topology.schema import Role


class Nixl(KvConnector):
    name = "nixl"
    counts_transfers = True
    uses_nixl = True
    address_variables = ("VLLM_NIXL_SIDE_CHANNEL_HOST",)

    @classmethod
    def set_up(cls, inputs: Inputs, shapes: Shapes, why: str, notes: Notes) -> KvConnector:
        spec, engine = inputs.topology.transfer, inputs.engine
        given, raw = inputs.user.connectors, inputs.user.connectors.shared
        own_extra = raw.get("kv_connector_extra_config", {})
        _check(inputs, shapes)
        for own in filter(None, given.transfer_connectors.values()):
            _review(inputs, own, notes)
        if "kv_buffer_device" in raw:
            spec = spec.model_copy(
                update={"buffer": "host" if raw["kv_buffer_device"] == "cpu" else "device"}
            )
        if engine.packages and not _is_installed(engine):
            notes.warn("the engine's environment has no nixl package, which this transfer needs")
        if "UCX" in str(own_extra.get("backends") or "UCX"):
            route = choose_route(spec, inputs.platform, engine.ucx_transports, inputs.site, notes)
        else:
            device = inputs.platform.transports if spec.buffer != "host" else None
            route = UcxRoute(device.buffer if device else "cpu", "", "the topology's backends")
        # Each of NIXL's own threads would spin on a core that a CPU engine computes on.
        extra = {"num_threads": 0} if inputs.on_cpu else {}
        config = {
            "kv_connector": "NixlConnector",
            "kv_buffer_device": route.buffer,
            **RECOMPUTE_FAILED_LOADS,
            **raw,
            "kv_connector_extra_config": {**extra, "kv_lease_duration": inputs.lease_seconds, **own_extra},
        }
        if raw or spec.connector == cls.name:
            why = "set in the topology"
        elif not inputs.on_cpu:
            why = "vLLM's connector for GPUs"
        elif given.has_caches:
            why = "the tmpfs connector runs beside no other"
        transfer = Transfer(
            cls.name,
            f"{why}; it uses {route.reason}",
            ucx_tls=route.tls or None,
            has_fallback=route.has_fallback,
            may_be_bypassed=bool(given.stacks["decode"].before),
        )
        return cls(transfer, config, given.transfer_connectors)

    @classmethod
    def pairs_unequal_sizes(cls, inputs: Inputs) -> bool:
        is_asked_for = inputs.topology.transfer.connector != "auto" or inputs.user.connectors.shared
        return bool(is_asked_for) or _is_installed(inputs.engine)

    @property
    def copies_blocks_once(self) -> bool:
        return self.has_host_buffer

    def side_port_count(self, shape: RoleShape) -> int:
        return shape.data_parallel  # each scheduler listens on the first one plus its rank

    def role_env(self, inputs: Inputs, role: Role) -> dict[str, str]:
        tls, interface = self.transfer.ucx_tls, inputs.site.interface
        if not tls:
            return {}
        return {"UCX_TLS": tls} | ({"UCX_NET_DEVICES": interface} if interface and "tcp" in tls else {})

    def env_defaults(self, inputs: Inputs, role: Role) -> Sequence[Default]:
        transports = inputs.platform.transports
        return transports.direct_env if transports and self.transfer.ucx_tls else ()

    def instance_env(self, side_ports: Sequence[int]) -> dict[str, str]:
        return {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_ports[0])}


def _is_installed(engine: Engine) -> bool:
    return any(name.startswith(("nixl", "rixl")) for name in engine.packages)


def _review(inputs: Inputs, raw: Mapping[str, Any], notes: Notes) -> None:
    extra, transports = raw.get("kv_connector_extra_config", {}), inputs.platform.transports
    if raw.get("kv_buffer_device", "cpu") not in ("cpu", transports.buffer if transports else "cpu"):
        raise BadInputError(
            f"the connector's `kv_buffer_device` names no memory of the {inputs.platform.name} platform",
            "Remove it: `transfer.buffer` chooses between the device and the host.",
        )
    if "shared_storage_path" in extra:
        notes.warn(
            "NixlConnector ignores shared_storage_path; "
            "`connector: tmpfs` with `tmpfs: {path: ...}` sends KV through a tmpfs"
        )
    if extra.get("bidirectional_kv_xfer"):
        notes.warn(
            "the proxy never sends decode's KV back to prefill, so with bidirectional_kv_xfer decode only "
            "holds each request's blocks for minutes: remove it"
        )
    if raw["kv_connector"] == "NixlPushConnector":
        notes.warn("`up` can't prove a transfer by NixlPushConnector, and will stop: use NixlConnector")


def _check(inputs: Inputs, shapes: Shapes) -> None:
    if not (inputs.on_cpu or inputs.platform.transports):
        raise UnusableError(
            f"NIXL can't reach the memory of an {inputs.platform.device_name}",
            way_back_to_auto(inputs),
        )
    fewer, more = sorted(shape.tensor_parallel for shape in shapes.values())
    if more % fewer:
        raise BadInputError(
            f"KV can't move between tensor-parallel sizes {fewer} and {more}",
            "Make one role's `tensor_parallel` a multiple of the other's.",
        )
