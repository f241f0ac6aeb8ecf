"""One module a KV connector, and the choice between them."""

from collections.abc import Mapping
from typing import Any

from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.connectors.choice import first_usable
from pdctl.plan.connectors.custom import Custom
from pdctl.plan.connectors.mooncake import Mooncake
from pdctl.plan.connectors.nixl import Nixl
from pdctl.plan.connectors.none import NoConnector
from pdctl.plan.connectors.tmpfs import Tmpfs
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.sizes import RoleShape
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role

# `connector: auto` takes the first selectable one that can serve.
CONNECTORS: dict[str, type[KvConnector]] = {c.name: c for c in (Tmpfs, Nixl, Mooncake, Custom, NoConnector)}
SELECTABLE = tuple(name for name, connector in CONNECTORS.items() if connector.is_selectable)

_IDLE_KEYS = ("kv_rank", "kv_parallel_size")
_LEGACY_KEYS = (*_IDLE_KEYS, "kv_ip", "kv_buffer_size")


def candidates(inputs: PlanInputs) -> list[type[KvConnector]]:
    """Those that the topology allows, the best first."""
    wanted = inputs.topology.transfer.connector
    if inputs.topology.unified is not None:
        return [NoConnector]
    if isinstance(wanted, dict):
        known = {c.vllm_name: c for c in CONNECTORS.values() if c.vllm_name}
        return [known.get(wanted["kv_connector"], Custom)]
    return [CONNECTORS[name] for name in SELECTABLE if wanted in (name, "auto")]


def choose_connector(inputs: PlanInputs, shapes: Mapping[Role, RoleShape], notes: Notes) -> KvConnector:
    ranks = {role: shape.tensor_parallel for role, shape in shapes.items()}
    spec, options = inputs.topology.transfer, candidates(inputs)
    raw = _raw_config(inputs, notes) if options[0].transfers_kv else {}
    connector = first_usable(inputs, options, ranks, raw, notes)
    if spec.tmpfs.path and connector.transfers_kv and not connector.keeps_pools:
        notes.warn("transfer.tmpfs.path has no effect without the tmpfs connector")
    return connector


def _raw_config(inputs: PlanInputs, notes: Notes) -> Mapping[str, Any]:
    given = inputs.topology.transfer.connector
    if not isinstance(given, dict):
        return {}
    if not isinstance(given.get("kv_connector_extra_config", {}), dict):
        raise BadInputError("kv_connector_extra_config must be a mapping", "Write it as {key: value}.")
    if "engine_id" in given:
        raise BadInputError("transfer.connector has an `engine_id`", "Remove it: each engine needs its own.")
    keys = _IDLE_KEYS if supports(inputs.engine.version, Feature.LEGACY_KV_KEYS) else _LEGACY_KEYS
    if dead := [key for key in keys if key in given]:
        notes.warn(f"left {' and '.join(dead)} out of the connector's config: vLLM ignores or rejects them")
    return {key: value for key, value in given.items() if key not in dead}
