"""The best layout on this host that its memory allows."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.command.host_buffer import guard_host_buffer
from pdctl.plan.connectors import choose_connector
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.connectors.choice import leans_to_nixl
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.budgets import Budget, list_budgets, tmpfs_mount
from pdctl.plan.memory.fit import fit, staging_floor
from pdctl.plan.memory.footprint import footprints
from pdctl.plan.memory.shortfall import pool_shortage
from pdctl.plan.memory.sizes import RoleShape, Sizes, accelerator_dtype
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement import devices, ranks
from pdctl.plan.placement.layout import Cores, DoesNotFitError, Placement, cpus_of
from pdctl.plan.placement.role_cores import divide_host
from pdctl.plan.platforms.cpu import dtypes_for
from pdctl.topology.schema import Role
from pdctl.units import format_cpu_list

Shapes = Mapping[Role, RoleShape]
Placer = Callable[[Shapes, KvConnector, Notes], tuple[list[Placement], Cores]]


@dataclass(frozen=True)
class Layout:
    inputs: PlanInputs  # with the flags that the connector demands
    placements: list[Placement]
    proxy: Cores  # empty where the machine can't afford it one
    budgets: list[Budget]
    sizes: Sizes
    connector: KvConnector
    notes: Notes


def place(inputs: PlanInputs, host: Host, notes: Notes) -> Layout:
    inputs = replace(inputs, cpu_flags=host.flags)
    try:
        layout = _place(inputs, host, notes.copy())
    except DoesNotFitError as error:
        if other := _without_tmpfs(inputs, host, notes, error.message):
            return other
        raise
    shortage = pool_shortage(layout.inputs, layout.budgets, layout.sizes.footprints)
    if layout.connector.keeps_pools and inputs.site.user_id and not tmpfs_mount(inputs, host, 0).exists:
        shortage = "transfer.tmpfs.path is no tmpfs, which only root can mount"
    return (shortage and _without_tmpfs(inputs, host, notes, shortage)) or layout


def _without_tmpfs(inputs: PlanInputs, host: Host, notes: Notes, shortage: str) -> Layout | None:
    if inputs.on_cpu and leans_to_nixl(inputs):
        with suppress(BadInputError):
            return _place(replace(inputs, tmpfs_shortage=shortage), host, notes.copy())
    return None


def _place(inputs: PlanInputs, host: Host, notes: Notes) -> Layout:
    candidates, placer = (_on_cpus if inputs.on_cpu else _on_devices)(inputs, host, notes)
    dtypes = _dtypes(inputs, host)

    def attempt(
        dtype: str, dtype_reason: str, shapes: Shapes, shape_reason: str, *, overdraw: bool = False
    ) -> Layout:
        own = notes.copy()
        own.choose("dtype", dtype, dtype_reason)
        _explain_shapes(inputs, shapes, shape_reason, own)
        connector = choose_connector(inputs, shapes, own)
        guarded = guard_host_buffer(inputs, connector, own)
        placements, proxy = placer(shapes, connector, own)
        needs = footprints(guarded, dtype, shapes, connector, placements, own)
        staging = staging_floor(guarded, connector, needs)
        budgets = list_budgets(guarded, host, placements, needs, connector, staging)
        sizes = fit(guarded, dtype, shapes, needs, budgets, own, staging_floor=staging, overdraw=overdraw)
        return Layout(guarded, placements, proxy, budgets, sizes, connector, own)

    errors: list[DoesNotFitError] = []
    for dtype in dtypes:
        errors.clear()
        for candidate in candidates:
            try:
                return attempt(*dtype, *candidate)
            except DoesNotFitError as error:
                errors.append(error)
            except BadInputError:
                # Only the first shape is the user's doing; a later one that can't work is passed over.
                if not errors:
                    raise
    if inputs.model.assumed:  # a guess is no ground for a refusal
        return attempt(*dtypes[-1], *candidates[0], overdraw=True)
    raise min(errors, key=lambda error: error.short_bytes)


def _on_cpus(
    inputs: PlanInputs, host: Host, notes: Notes
) -> tuple[list[tuple[dict[Role, RoleShape], str]], Placer]:
    for role, spec in inputs.topology.roles.items():
        if spec.devices:
            raise BadInputError(
                f"{role} names devices, but the platform is cpu",
                "Remove `devices`, or set `platform` and install its vLLM with `pdctl install --platform`.",
            )
    owned = divide_host(inputs, host, notes)

    def place_engines(shapes: Shapes, connector: KvConnector, notes: Notes) -> tuple[list[Placement], Cores]:
        placements = []
        for role, cores in owned.roles.items():
            mine = ranks.place_on_cores(inputs, host, role, cores, shapes[role], polls=connector.uses_nixl)
            used = {cpu for each in mine for cpu in each.cpus}
            if idle := cpus_of(core for core in cores if used.isdisjoint(core.cpus)):
                notes.warn(
                    f"{role} leaves CPUs {format_cpu_list(idle)} idle, since a rank stays within one NUMA "
                    "node and one kind of core; more `replicas` would use them"
                )
            placements += mine
        return placements, owned.proxy

    return list(ranks.candidate_shapes(inputs, owned.roles)), place_engines


def _on_devices(
    inputs: PlanInputs, host: Host, notes: Notes
) -> tuple[list[tuple[dict[Role, RoleShape], str]], Placer]:
    owned = devices.divide_devices(inputs, host, notes)

    def place_engines(shapes: Shapes, connector: KvConnector, notes: Notes) -> tuple[list[Placement], Cores]:
        return devices.place_on_devices(inputs, host, owned, shapes, notes)

    return list(devices.candidate_shapes(inputs, owned)), place_engines


def _dtypes(inputs: PlanInputs, host: Host) -> list[tuple[str, str]]:
    if inputs.user.dtype:
        return [(inputs.user.dtype, "set in the topology")]
    if inputs.on_cpu:
        return dtypes_for(host, inputs.model)
    return [(accelerator_dtype(inputs.model), "vLLM's choice for this checkpoint")]


def _explain_shapes(inputs: PlanInputs, shapes: Shapes, reason: str, notes: Notes) -> None:
    for role, shape in shapes.items():
        spec = inputs.topology.roles[role]
        given = (spec.replicas or 1, spec.tensor_parallel or 1) == (shape.replicas, shape.tensor_parallel)
        given = given and bool(spec.replicas or spec.tensor_parallel)
        value = f"{count(shape.replicas, 'replica')} of {count(shape.tensor_parallel, 'rank')}"
        notes.choose(role, value, "set in the topology" if given else reason)
