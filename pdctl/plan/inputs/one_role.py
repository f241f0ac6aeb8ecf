"""One role of a split deployment, on a host of its own. The other role is planned on its host."""

from dataclasses import replace

from pdctl.errors import BadInputError
from pdctl.plan.notes import Notes
from pdctl.plan.result import Site
from pdctl.topology.schema import Role, RoleSpec, Topology


def on_own_host(site: Site, role: Role, address: str, interface: str | None) -> Site:
    return replace(
        site, role=role, listen_host=address, side_channel_host=address, interface=interface, same_host=False
    )


def local_roles(topology: Topology, site: Site, notes: Notes) -> dict[Role, RoleSpec]:
    if site.role is None:
        return topology.roles
    if topology.unified is not None:
        raise BadInputError(
            f"the topology has no {site.role} role",
            "Run `pdctl up` on each host, and give their URLs to `pdctl proxy --unified`.",
        )
    for name, spec in topology.roles.items():
        if not spec.tensor_parallel:
            notes.assume(f"{name}.tensor_parallel is 1, since neither host knows the other's hardware")
    spec = topology.roles[site.role]
    return {site.role: spec.model_copy(update={"tensor_parallel": spec.tensor_parallel or 1})}
