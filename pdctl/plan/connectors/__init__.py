"""One module a KV connector, and the choice between them."""

from collections.abc import Mapping

from pdctl.plan.command.raw_connectors import KV_ROLES, planned_by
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


def candidates(inputs: PlanInputs) -> list[type[KvConnector]]:
    """Those that the topology allows, the best first."""
    wanted, raw = inputs.topology.transfer.connector, inputs.user.connectors
    if inputs.topology.unified is not None:
        return [NoConnector]
    if raw.shared:
        return [CONNECTORS[planned_by(raw.shared) or Custom.name]]
    if wanted in SELECTABLE:
        return [CONNECTORS[str(wanted)]]
    return [CONNECTORS[name] for name in SELECTABLE if not (raw.has_caches and name == Tmpfs.name)]


def choose_connector(inputs: PlanInputs, shapes: Mapping[Role, RoleShape], notes: Notes) -> KvConnector:
    ranks = {role: shape.tensor_parallel for role, shape in shapes.items()}
    if inputs.site.role:  # the other has no shape on this host
        ranks = {role: getattr(inputs.topology, role).tensor_parallel for role in KV_ROLES}
    return first_usable(inputs, candidates(inputs), ranks, inputs.user.connectors.shared, notes)
