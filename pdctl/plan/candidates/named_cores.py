"""The cores that a role's `socket`, `numa` or `cpus` names."""

from dataclasses import dataclass, replace

from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.candidates.cores import Cores, ordered
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role, RoleSpec, Topology
from pdctl.units import format_cpu_list


@dataclass(frozen=True)
class Region:
    cores: Cores
    named: bool = False  # else it is the whole machine
    exact: bool = False  # a list of CPUs, none of which may go to anyone else


def region_of(topology: Topology, role: Role, host: Host, notes: Notes) -> Region:
    spec = topology.roles[role]
    if problem := _missing(spec, host):
        if topology.fallback != "split":
            raise BadInputError(
                f"{role} asks for {problem}",
                "Name what `pdctl detect` shows, or set `fallback: split` to divide what there is.",
            )
        notes.warn(f"{role} asks for {problem}: splitting what there is")
        return Region(ordered(host.cores))
    cores = [
        core
        for core in host.cores
        if spec.socket in (None, core.socket) and (spec.numa is None or core.node in spec.numa)
    ]
    if spec.cpus is not None:
        wanted = set(spec.cpus)
        cores = [
            replace(core, cpus=cpus) for core in cores if (cpus := tuple(c for c in core.cpus if c in wanted))
        ]
    named = (spec.socket, spec.numa, spec.cpus) != (None, None, None)
    return Region(ordered(cores), named, exact=spec.cpus is not None)


def _missing(spec: RoleSpec, host: Host) -> str | None:
    for noun, wanted, present in (
        ("socket", () if spec.socket is None else (spec.socket,), set(host.sockets)),
        ("NUMA node", spec.numa or (), {core.node for core in host.cores}),
        ("CPU", spec.cpus or (), set(host.cpus)),
    ):
        if absent := set(wanted) - present:
            return f"{_list(noun, absent)}, but this machine offers only {_list(noun, present)}"
    return None


def _list(noun: str, ids: set[int]) -> str:
    return f"{noun}{'s' * (len(ids) > 1)} {format_cpu_list(ids)}"
