"""The second stage: the best layout on this host that its memory allows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.connectors import choose_connector
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs import Inputs
from pdctl.plan.memory.budgets import list_budgets
from pdctl.plan.memory.fit import fit
from pdctl.plan.memory.sizes import Shape, Sizes, accelerator_dtype, footprint
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement import devices as accelerators
from pdctl.plan.placement import ranks as teams
from pdctl.plan.placement.layout import Cores, DoesNotFitError, Seat, cpus_of
from pdctl.plan.placement.role_cores import divide_host
from pdctl.plan.platforms.cpu import dtypes_for
from pdctl.topology.schema import Role
from pdctl.units import format_cpu_list

Shapes = Mapping[Role, Shape]
Seater = Callable[[Shapes, KvConnector, Notes], tuple[list[Seat], Cores]]


@dataclass(frozen=True)
class Placement:
    seats: list[Seat]
    proxy: Cores  # empty where the machine can't afford it one
    sizes: Sizes
    connector: KvConnector
    notes: Notes


def place(inputs: Inputs, host: Host, notes: Notes) -> Placement:
    candidates, seater = (_on_cpus if inputs.on_cpu else _on_devices)(inputs, host, notes)
    dtypes = _dtypes(inputs, host)

    def attempt(
        dtype: str, dtype_reason: str, shapes: Shapes, shape_reason: str, *, overdraw: bool = False
    ) -> Placement:
        own = notes.copy()
        own.choose("dtype", dtype, dtype_reason)
        _explain_shapes(inputs, shapes, shape_reason, own)
        connector = choose_connector(
            inputs, {role: shape.tensor_parallel for role, shape in shapes.items()}, own
        )
        seats, proxy = seater(shapes, connector, own)
        prints = {role: footprint(inputs, dtype, shape.tensor_parallel) for role, shape in shapes.items()}
        budgets = list_budgets(inputs, host, seats, prints, connector)
        return Placement(
            seats, proxy, fit(inputs, dtype, shapes, budgets, own, overdraw=overdraw), connector, own
        )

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


def _on_cpus(inputs: Inputs, host: Host, notes: Notes) -> tuple[list[tuple[dict[Role, Shape], str]], Seater]:
    for role, spec in inputs.topology.roles.items():
        if spec.devices:
            raise BadInputError(
                f"{role} names devices, but the platform is cpu",
                "Remove `devices`, or set `platform` and install its vLLM with `pdctl install --platform`.",
            )
    pools = divide_host(inputs, host, notes)

    def seat(shapes: Shapes, connector: KvConnector, notes: Notes) -> tuple[list[Seat], Cores]:
        seats = []
        for role, cores in pools.roles.items():
            mine = teams.seat_role(inputs, host, role, cores, shapes[role], polls=connector.uses_nixl)
            used = {cpu for each in mine for cpu in each.cpus}
            if idle := cpus_of(core for core in cores if used.isdisjoint(core.cpus)):
                notes.warn(
                    f"{role} leaves CPUs {format_cpu_list(idle)} idle, since a team stays within one NUMA "
                    "node and one kind of core; more `replicas` would use them"
                )
            seats += mine
        return seats, pools.proxy

    return list(teams.candidate_shapes(inputs, pools.roles)), seat


def _on_devices(
    inputs: Inputs, host: Host, notes: Notes
) -> tuple[list[tuple[dict[Role, Shape], str]], Seater]:
    pools = accelerators.divide_devices(inputs, host, notes)

    def seat(shapes: Shapes, connector: KvConnector, notes: Notes) -> tuple[list[Seat], Cores]:
        return accelerators.seat_on_devices(inputs, host, pools, shapes, notes)

    return list(accelerators.candidate_shapes(inputs, pools)), seat


def _dtypes(inputs: Inputs, host: Host) -> list[tuple[str, str]]:
    if inputs.user.dtype:
        return [(inputs.user.dtype, "set in the topology")]
    if inputs.on_cpu:
        return dtypes_for(host, inputs.model)
    return [(accelerator_dtype(inputs.model), "vLLM's choice for this checkpoint")]


def _explain_shapes(inputs: Inputs, shapes: Shapes, reason: str, notes: Notes) -> None:
    for role, shape in shapes.items():
        spec = inputs.topology.roles[role]
        given = (spec.replicas or 1, spec.tensor_parallel or 1) == (shape.replicas, shape.tensor_parallel)
        given = given and bool(spec.replicas or spec.tensor_parallel)
        value = f"{count(shape.replicas, 'replica')} of {count(shape.tensor_parallel, 'rank')}"
        notes.choose(role, value, "set in the topology" if given else reason)
