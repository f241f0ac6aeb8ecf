"""Within a role's cores: how many replicas and ranks, and each rank's OpenMP team."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby

from pdctl.host.machine import Host
from pdctl.plan.advice import OVERSUBSCRIBE, Advice, AdvisedError
from pdctl.plan.connectors import candidates
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.memory.sizes import RoleShape, parallel_sizes
from pdctl.plan.notes import count
from pdctl.plan.placement.layout import (
    Cores,
    Placement,
    Rank,
    cpus_of,
    memory_node_of,
    speed,
    split_evenly,
)
from pdctl.topology.schema import Role

CORES_TO_AFFORD_SERVICE = (6, 24)  # a rank's cores, from which the API server and then the scheduler get one


def domains(cores: Cores) -> list[Cores]:
    """The runs of ordered cores that one team may span: one NUMA node, and one kind."""
    return [tuple(run) for _, run in groupby(cores, lambda core: (core.kind, core.socket, core.node))]


def _main_domains(cores: Cores) -> list[Cores]:
    """Those worth a rank each: not the slower kind, and not the sliver of a node that a cpuset leaves."""
    runs = domains(cores)
    best = max(runs, key=speed)
    return [run for run in runs if run[0].kind == best[0].kind and 2 * len(run) >= len(best)]


def candidate_shapes(
    inputs: PlanInputs, owned: Mapping[Role, Cores]
) -> Iterator[tuple[dict[Role, RoleShape], str]]:
    """The best shapes first, then those that need less memory, each with its reason."""
    specs, allowed = inputs.topology.roles, parallel_sizes(inputs)
    runs = {role: _main_domains(cores) for role, cores in owned.items()}
    nodes = {role: len(runs[role]) for role in runs}

    def largest(limit: int) -> int:
        return max(size for size in allowed if size <= max(limit, 1))

    def shapes(open_size: int, *, fill: bool) -> dict[Role, RoleShape]:
        sizes = {}
        for role, spec in specs.items():
            if spec.tensor_parallel:
                sizes[role] = spec.tensor_parallel
            elif spec.replicas and fill:
                sizes[role] = largest(nodes[role] // spec.replicas)
        # NIXL can only move KV between sizes of which one is a multiple of the other.
        if sizes and (_needs_equal_sizes(inputs) or max(sizes.values()) % min(sizes.values())):
            given = [spec.tensor_parallel for spec in specs.values() if spec.tensor_parallel]
            sizes = {role: specs[role].tensor_parallel or min(given or sizes.values()) for role in specs}
        result = {}
        for role, spec in specs.items():
            # An open role follows the other, since the tmpfs connector needs equal sizes.
            size = sizes.get(role) or next((s for s in sizes.values() if s <= len(owned[role])), open_size)
            result[role] = RoleShape(spec.replicas or (max(1, nodes[role] // size) if fill else 1), size)
        return result

    per_socket = math.gcd(*(n for run in runs.values() for n in Counter(d[0].socket for d in run).values()))
    best = max(size for size in allowed if per_socket % size == 0)
    if max(nodes.values()) > 1:
        yield shapes(best, fill=True), "a rank or a replica on each NUMA node, as the head count allows"
    else:
        yield shapes(best, fill=True), "within one NUMA node, all threads share one copy of the weights"
    for size in allowed:
        if best < size <= min(nodes.values()):
            yield shapes(size, fill=True), "the model has to be spread over this many NUMA nodes to fit"
    for size in sorted({best, 1}, reverse=True):
        yield shapes(size, fill=False), "memory is too short for an engine on each NUMA node"


def _needs_equal_sizes(inputs: PlanInputs) -> bool:
    return not any(connector.pairs_unequal_sizes(inputs) for connector in candidates(inputs))


def place_on_cores(
    inputs: PlanInputs, host: Host, role: Role, cores: Cores, shape: RoleShape, *, polls: bool
) -> list[Placement]:
    """`polls`: each rank has a NIXL thread, which spins."""
    if shape.ranks > len(cores) and not inputs.may_share:
        raise AdvisedError(
            f"{role} has {count(len(cores), 'physical core')} for {count(shape.ranks, 'rank')}",
            Advice("lower its `replicas` or `tensor_parallel`"),
            OVERSUBSCRIBE,
        )
    groups, size = _cores_of_ranks(cores, shape), shape.tensor_parallel
    return [
        _place_engine(host, role, replica, groups[replica * size : (replica + 1) * size], polls)
        for replica in range(shape.replicas)
    ]


def _cores_of_ranks(cores: Cores, shape: RoleShape) -> list[Cores]:
    if shape.ranks > len(cores):
        return split_evenly(cores, shape.ranks)
    runs = domains(cores)
    if shape.tensor_parallel > 1:
        # Ranks move in step, so they should be alike.
        alike = _main_domains(cores)
        runs = alike if sum(map(len, alike)) >= shape.ranks else runs
    loads = [0] * len(runs)
    for _ in range(shape.ranks):
        open_runs = (i for i, run in enumerate(runs) if loads[i] < len(run))
        # Of two runs that would serve it equally, the emptier, so that no cores stay idle for nothing.
        loads[max(open_runs, key=lambda i: (speed(runs[i]) / (loads[i] + 1), -loads[i]))] += 1
    return [group for run, load in zip(runs, loads, strict=True) if load for group in split_evenly(run, load)]


def _place_engine(host: Host, role: Role, replica: int, groups: list[Cores], polls: bool) -> Placement:
    # Set-aside cores come from the end: NIXL moves a thread to the last core of each node.
    poll = [group[-1] for group in groups] if polls and min(map(len, groups)) > 1 else []
    free = [group[:-1] for group in groups] if poll else groups
    smallest = min(map(len, free))
    wanted = sum(smallest >= enough for enough in CORES_TO_AFFORD_SERVICE)
    surplus = sum(map(len, free)) - smallest * len(free)
    threads = smallest - math.ceil(max(0, wanted - surplus) / len(free))
    ranks = tuple(
        Rank(memory_node_of(host, group[0].node), tuple(sorted(core.cpus[0] for core in group[:threads])))
        for group in free
    )
    service = cpus_of(core for group in free for core in group[threads:])
    return Placement(
        role, replica, cpus_of(core for group in groups for core in group), ranks, service, tuple(poll)
    )
