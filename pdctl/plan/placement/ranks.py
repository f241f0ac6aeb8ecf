"""Within a role's cores: how many replicas and ranks, and each rank's OpenMP team."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby

from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.connectors import candidates
from pdctl.plan.inputs import Inputs
from pdctl.plan.memory.sizes import Shape, parallel_sizes
from pdctl.plan.notes import count
from pdctl.plan.placement.layout import SHARING_FIX, Cores, Rank, Seat, cpus_of, deal, memory_node_of, speed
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


def candidate_shapes(inputs: Inputs, pools: Mapping[Role, Cores]) -> Iterator[tuple[dict[Role, Shape], str]]:
    """The best shapes first, then those that need less memory, each with its reason."""
    specs, allowed = inputs.topology.roles, parallel_sizes(inputs)
    runs = {role: _main_domains(cores) for role, cores in pools.items()}
    nodes = {role: len(runs[role]) for role in runs}

    def largest(limit: int) -> int:
        return max(size for size in allowed if size <= max(limit, 1))

    def shapes(open_size: int, *, fill: bool) -> dict[Role, Shape]:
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
            size = sizes.get(role) or next((s for s in sizes.values() if s <= len(pools[role])), open_size)
            result[role] = Shape(spec.replicas or (max(1, nodes[role] // size) if fill else 1), size)
        return result

    per_socket = math.gcd(*(n for run in runs.values() for n in Counter(d[0].socket for d in run).values()))
    best = max(size for size in allowed if per_socket % size == 0)
    if max(nodes.values()) > 1:
        yield shapes(best, fill=True), "a rank or a replica on each NUMA node, as the head count allows"
    else:
        yield shapes(best, fill=True), "within one NUMA node, one team shares one copy of the weights"
    for size in allowed:
        if best < size <= min(nodes.values()):
            yield shapes(size, fill=True), "the model has to be spread over this many NUMA nodes to fit"
    for size in sorted({best, 1}, reverse=True):
        yield shapes(size, fill=False), "memory is too short for an engine on each NUMA node"


def _needs_equal_sizes(inputs: Inputs) -> bool:
    return not any(connector.pairs_unequal_sizes(inputs) for connector in candidates(inputs))


def seat_role(
    inputs: Inputs, host: Host, role: Role, cores: Cores, shape: Shape, *, polls: bool
) -> list[Seat]:
    """`polls`: each rank has a NIXL thread, which spins."""
    if shape.ranks > len(cores) and not inputs.may_share:
        raise BadInputError(
            f"{role} has {count(len(cores), 'physical core')} for {count(shape.ranks, 'rank')}",
            f"Lower its `replicas` or `tensor_parallel`. {SHARING_FIX}",
        )
    hands, size = _deal_ranks(cores, shape), shape.tensor_parallel
    return [
        _seat(host, role, replica, hands[replica * size : (replica + 1) * size], polls)
        for replica in range(shape.replicas)
    ]


def _deal_ranks(cores: Cores, shape: Shape) -> list[Cores]:
    if shape.ranks > len(cores):
        return deal(cores, shape.ranks)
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
    return [hand for run, load in zip(runs, loads, strict=True) if load for hand in deal(run, load)]


def _seat(host: Host, role: Role, replica: int, hands: list[Cores], polls: bool) -> Seat:
    # Set-aside cores come from the end: NIXL moves a thread to the last core of each node.
    poll = [hand[-1] for hand in hands] if polls and min(map(len, hands)) > 1 else []
    free = [hand[:-1] for hand in hands] if poll else hands
    smallest = min(map(len, free))
    wanted = sum(smallest >= enough for enough in CORES_TO_AFFORD_SERVICE)
    surplus = sum(map(len, free)) - smallest * len(free)
    team_size = smallest - math.ceil(max(0, wanted - surplus) / len(free))
    ranks = tuple(
        Rank(memory_node_of(host, hand[0].node), tuple(sorted(core.cpus[0] for core in hand[:team_size])))
        for hand in free
    )
    service = cpus_of(core for hand in free for core in hand[team_size:])
    return Seat(
        role, replica, cpus_of(core for hand in hands for core in hand), ranks, service, cpus_of(poll)
    )
