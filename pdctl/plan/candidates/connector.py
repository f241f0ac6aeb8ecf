"""Which of the connectors that a topology allows can carry its model, and which `auto` prefers."""

from pdctl.plan.advice import Advice, AdvisedError, use_connector, use_unified
from pdctl.plan.connectors import CONNECTORS, SELECTABLE
from pdctl.plan.connectors.base import KvConnector, Shapes, UnusableError, tensor_sizes
from pdctl.plan.connectors.custom import Custom
from pdctl.plan.connectors.mooncake import Mooncake
from pdctl.plan.connectors.none import NoConnector
from pdctl.plan.connectors.tmpfs import Tmpfs, has_plain_attention
from pdctl.plan.inputs.raw_connectors import planned_by
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.shape import RoleShape

_NIXL_STATES = ("Mamba", "Mamba2", "gated delta net")


def allowed_connectors(inputs: Inputs) -> list[type[KvConnector]]:
    """The best first."""
    wanted, raw = inputs.topology.transfer.connector, inputs.user.connectors
    if inputs.topology.unified is not None:
        return [NoConnector]
    if raw.shared:
        return [CONNECTORS[planned_by(raw.shared) or Custom.name]]
    if wanted in SELECTABLE:
        return [CONNECTORS[str(wanted)]]
    return [CONNECTORS[name] for name in SELECTABLE if not (raw.has_caches and name == Tmpfs.name)]


def choose_connector(inputs: Inputs, local: Shapes, tmpfs_shortage: str | None, notes: Notes) -> KvConnector:
    # A role on another host has the shape that the topology gives it.
    shapes = {
        role: local.get(role) or RoleShape(1, spec.tensor_parallel or 1, spec.data_parallel or 1)
        for role, spec in inputs.topology.roles.items()
    }
    is_auto = inputs.topology.transfer.connector == "auto"
    why = "" if is_auto else "set in the topology"
    errors: list[UnusableError] = []
    for option in allowed_connectors(inputs):
        if is_auto and option is Tmpfs and (reason := _passes_over_tmpfs(inputs, tmpfs_shortage)):
            why = reason
            continue
        try:
            own = notes.copy()
            connector = option.set_up(inputs, shapes, why, own)
            _check_states(inputs, connector, shapes, own)
        except UnusableError as error:
            why = error.message
            # Of no interest to one who did not ask for it.
            errors += [] if is_auto and option is Mooncake and errors else [error]
            continue
        notes.choices, notes.assumptions, notes.warnings = own.choices, own.assumptions, own.warnings
        if connector.has_host_buffer and not inputs.on_cpu and Tmpfs.can_serve(inputs, shapes):
            reason = "on one host, it stages only the prompts in flight; no model has run on a device with it"
            notes.choose("another transfer", "`connector: tmpfs`", reason)
        return connector
    own_fixes = [error.fix for error in errors if error.fix and "`connector: auto`" not in error.fix]
    raise AdvisedError(
        ", and ".join(error.message for error in errors),
        *(Advice(fix[0].lower() + fix[1:].rstrip(".")) for fix in own_fixes),
        use_connector("auto" if inputs.on_cpu or not _nixl_obstacle(inputs) else "tmpfs"),
        use_unified(inputs.topology),
    )


def may_fall_back_to_nixl(inputs: Inputs) -> bool:
    """Whether `auto` gives the tmpfs up when it is short of room, as it does for all but plain attention."""
    spec, packages = inputs.topology.transfer, inputs.engine.packages
    has_nixl = not packages or any(name.startswith(("nixl", "rixl")) for name in packages)
    is_open = spec.connector == "auto" and not spec.tmpfs.staging
    return is_open and has_nixl and not has_plain_attention(inputs) and not _nixl_obstacle(inputs)


def _passes_over_tmpfs(inputs: Inputs, shortage: str | None) -> str | None:
    spec = inputs.topology.transfer
    if not inputs.on_cpu:
        return "on devices, the tmpfs connector is taken only by name"
    if not may_fall_back_to_nixl(inputs):
        return None
    if spec.ucx_tls != "auto" or spec.buffer != "auto":
        return f"the topology sets transfer.{'buffer' if spec.ucx_tls == 'auto' else 'ucx_tls'}"
    return shortage and f"the tmpfs connector needs prefill's cache there, and {shortage}"


def _nixl_obstacle(inputs: Inputs) -> str | None:
    state = inputs.model.state
    if state and state.kind not in _NIXL_STATES:
        return f"NIXL can't carry the state of {state.kind} layers"
    return None


def _check_states(inputs: Inputs, connector: KvConnector, shapes: Shapes, notes: Notes) -> None:
    if not (inputs.model.has_state_layers and connector.transfers_kv):
        return
    if inputs.user.anywhere("disable-hybrid-kv-cache-manager"):
        raise UnusableError("a model with state layers needs vLLM's hybrid KV cache manager, which is off")
    if connector.uses_nixl and (obstacle := _nixl_obstacle(inputs)):
        raise UnusableError(obstacle)
    if connector.uses_nixl and len(tensor_sizes(shapes)) > 1:
        notes.warn(
            "vLLM does not list state layers as working between unequal tensor-parallel sizes: "
            "give both roles the same `tensor_parallel`"
        )
