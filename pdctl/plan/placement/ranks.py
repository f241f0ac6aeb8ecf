"""Within a role's cores: each engine's, and each rank's OpenMP team."""

from pdctl.host.machine import Host
from pdctl.plan.advice import OVERSUBSCRIBE, Advice, AdvisedError
from pdctl.plan.candidates.cores import (
    Cores,
    cpus_of,
    domains,
    main_domains,
    memory_node_of,
    speed,
    split_evenly,
)
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement.result import Placement, Rank
from pdctl.plan.placement.teams import deal, team_size
from pdctl.plan.shape import RoleShape
from pdctl.topology.schema import Role
from pdctl.units import format_cpu_list


def place_on_cores(
    candidate: Candidate, host: Host, role: Role, cores: Cores, notes: Notes
) -> list[Placement]:
    shape, polls = candidate.shapes[role], candidate.connector.uses_nixl
    if shape.ranks > len(cores) and not candidate.inputs.may_share:
        raise AdvisedError(
            f"{role} has {count(len(cores), 'physical core')} for {count(shape.ranks, 'rank')}",
            Advice(
                f"lower its `replicas`{', `data_parallel`' * (shape.data_parallel > 1)} or `tensor_parallel`"
            ),
            OVERSUBSCRIBE,
        )
    groups, size = _cores_of_ranks(cores, shape), shape.engine_ranks
    used = set(cpus_of(core for group in groups for core in group))
    if idle := cpus_of(core for core in cores if used.isdisjoint(core.cpus)):
        notes.warn(
            f"{role} leaves CPUs {format_cpu_list(idle)} idle, since a rank stays within one NUMA "
            "node and one kind of core; more `replicas` would use them"
        )
    return [
        _place_engine(host, role, replica, groups[replica * size : (replica + 1) * size], polls)
        for replica in range(shape.replicas)
    ]


def _cores_of_ranks(cores: Cores, shape: RoleShape) -> list[Cores]:
    if shape.ranks > len(cores):
        return split_evenly(cores, shape.ranks)
    alike = main_domains(cores)
    # An engine's ranks move in step, so they should be alike.
    keeps_alike = shape.engine_ranks > 1 and sum(map(len, alike)) >= shape.ranks
    return deal(alike if keeps_alike else domains(cores), shape.ranks, speed)


def _place_engine(host: Host, role: Role, replica: int, groups: list[Cores], polls: bool) -> Placement:
    threads, has_poll_core = team_size([len(group) for group in groups], polls)
    ranks = tuple(
        Rank(memory_node_of(host, group[0].node), tuple(sorted(core.cpus[0] for core in group[:threads])))
        for group in groups
    )
    # Set-aside cores come from the end: NIXL moves a thread to the last core of each node.
    poll = tuple(group[-1] for group in groups if has_poll_core)
    service = cpus_of(core for group in groups for core in group[threads : len(group) - has_poll_core])
    return Placement(role, replica, cpus_of(core for group in groups for core in group), ranks, service, poll)
