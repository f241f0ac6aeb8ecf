"""One role of a split deployment, on a host of its own. The other role is planned on its host."""

from dataclasses import replace

from pdctl.errors import BadInputError
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import Site
from pdctl.topology.schema import Role, RoleSpec, Topology


class _HostsShare(Topology):
    """Placement and sizing see one role, and connectors can still read the other's keys."""

    local_role: Role

    @property
    def roles(self) -> dict[Role, RoleSpec]:
        return {self.local_role: super().roles[self.local_role]}


def on_own_host(site: Site, role: Role, address: str, interface: str | None) -> Site:
    return replace(
        site, role=role, listen_host=address, side_channel_host=address, interface=interface, same_host=False
    )


def keep_to_role(inputs: PlanInputs, notes: Notes) -> PlanInputs:
    """What the hosts must agree on can't be left to each one's hardware."""
    topology, role = inputs.topology, inputs.site.role
    if role is None:
        return inputs
    if topology.unified is not None:
        raise BadInputError(
            f"the topology has no {role} role",
            "Run `pdctl up` on each host, and give their URLs to `pdctl proxy --unified`.",
        )
    agreed = {"dtype": inputs.user.dtype, "max-model-len": inputs.user.max_model_len}
    if unset := [f"`{flag}`" for flag, value in agreed.items() if not value]:
        raise BadInputError(
            f"each host would choose {' and '.join(unset)} for itself, and the roles must agree",
            f"Set {' and '.join(unset)} under engine.args.",
        )
    specs: dict[str, RoleSpec] = {}
    for name, spec in topology.roles.items():
        specs[name] = spec.model_copy(update={"tensor_parallel": spec.tensor_parallel or 1})
        if not spec.tensor_parallel:
            notes.assume(f"{name}.tensor_parallel is 1, since neither host knows the other's hardware")
    share = _HostsShare.model_construct(
        topology.model_fields_set, **{**dict(topology), **specs}, local_role=role
    )
    return replace(inputs, topology=share)
