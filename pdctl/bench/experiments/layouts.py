"""The ways to divide a machine between engines."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, product

from pdctl.bench.experiments.steps import takes_small_steps
from pdctl.bench.experiments.testbed import Testbed, hardware, placed, unsplit
from pdctl.errors import BadInputError
from pdctl.host.machine import Core, Host
from pdctl.plan.placement.role_cores import CORES_TO_AFFORD_PROXY
from pdctl.plan.result import Instance, Plan
from pdctl.topology.schema import PLACEMENT_KEYS, RoleSpec, Topology

SHARES = (1 / 8, 1 / 4, 1 / 3, 3 / 8, 1 / 2, 5 / 8, 2 / 3, 3 / 4, 7 / 8)  # of the cores, for prefill
NODE_SHARES = (1 / 2, 1 / 4, 3 / 4)  # of each node, where both roles are on all; lending evens out the rest
TENSOR_PARALLEL = (1, 2, 4, 8)
MAX_CPU_REPLICAS = 8  # in one role
MIN_RANK_CORES = 4  # where the machine has the cores; each rank also costs a copy or a share of the weights


@dataclass(frozen=True)
class Unit:
    """A physical core with its SMT siblings, or a device."""

    ids: tuple[int, ...]
    node: int | None


@dataclass(frozen=True)
class UnitGroup:
    """The engines of one role."""

    units: int
    replicas: int
    tensor_parallel: int

    @property
    def engine_units(self) -> float:
        return self.units / self.replicas


@dataclass(frozen=True)
class EngineLayout:
    pools: tuple[UnitGroup, ...]  # prefill and decode, or one that is unified
    unit: str  # core or device
    on_every_node: bool = False  # of several, each has both roles, which lend each other cores
    tuned_steps: bool = False  # unsplit, with steps as large as the token-gap target allows
    role_a_socket: bool = field(default=False, compare=False)  # or a node, on a machine with one socket

    @property
    def is_split(self) -> bool:
        return len(self.pools) == 2

    def resembles(self, planned: "EngineLayout") -> bool:
        """The same, but for a core that the planner took from a large pool for the proxy."""
        return (len(self.pools), self.on_every_node) == (len(planned.pools), planned.on_every_node) and all(
            (ours.replicas, ours.tensor_parallel) == (theirs.replicas, theirs.tensor_parallel)
            and 0 <= ours.units - theirs.units <= (ours.units >= CORES_TO_AFFORD_PROXY)
            for ours, theirs in zip(self.pools, planned.pools, strict=True)
        )

    @property
    def name(self) -> str:
        """Such as `2P:1D, 16+48 cores, TP 1+2`."""
        engines = ":".join(f"{pool.replicas}{role}" for pool, role in zip(self.pools, "PD", strict=False))
        units = "+".join(str(pool.units) for pool in self.pools)
        name = f"{engines if self.is_split else f'{self.pools[0].replicas} unsplit'}, {units} {self.unit}"
        name += "" if units == "1" else "s"
        if any(pool.tensor_parallel > 1 for pool in self.pools):
            name += ", TP " + "+".join(str(pool.tensor_parallel) for pool in self.pools)
        return name + ", on every node" * self.on_every_node + ", tuned steps" * self.tuned_steps


def units_of(instances: Sequence[Instance], plan: Plan, testbed: Testbed) -> int:
    if plan.platform != "cpu":
        return len({device for instance in instances for device in instance.devices})
    return len(_cores_of((cpu for instance in instances for cpu in instance.cpus), testbed.host))


def layout_of(plan: Plan, testbed: Testbed) -> EngineLayout:
    roles = [[i for i in plan.instances if i.role == role] for role in ("prefill", "decode", "unified")]
    pools = [
        UnitGroup(units_of(role, plan, testbed), len(role), role[0].tensor_parallel) for role in roles if role
    ]
    if plan.platform != "cpu" or len(pools) == 1:
        return EngineLayout(tuple(pools), "core" if plan.platform == "cpu" else "device")
    host = testbed.host
    cores = [_cores_of({cpu for instance in role for cpu in instance.cpus}, host) for role in roles[:2]]
    nodes = [{core.node for core in role} for role in cores]
    homes = [{core.socket for core in role} for role in cores] if len(host.sockets) > 1 else nodes
    on_every_node = nodes[0] == nodes[1] and len(nodes[0]) > 1 and _lends_within_nodes(plan, host)
    return EngineLayout(tuple(pools), "core", on_every_node, role_a_socket=homes[0].isdisjoint(homes[1]))


def _cores_of(cpus: Iterable[int], host: Host) -> list[Core]:
    wanted = set(cpus)
    return [core for core in host.cores if not wanted.isdisjoint(core.cpus)]


def _lends_within_nodes(plan: Plan, host: Host) -> bool:
    borrowers = [instance for instance in plan.instances if instance.borrow_cpus]
    reaches = ({(c.node, c.kind) for c in _cores_of((*i.cpus, *i.borrow_cpus), host)} for i in borrowers)
    return bool(borrowers) and all(len(reach) == 1 for reach in reaches)


def _units(topology: Topology, plan: Plan, testbed: Testbed) -> list[Unit]:
    """Where the file places every role, only that hardware. Otherwise the whole machine."""
    if plan.platform == "cpu":
        cores = sorted(testbed.host.cores, key=lambda core: (core.socket, core.node, core.cpus))
        units = [Unit(core.cpus, core.node) for core in cores if core.kind == "performance"]
    else:
        units = [Unit((d.index,), None) for d in testbed.host.devices if d.kind == plan.platform]
    specs = topology.roles.values()
    if all(any(getattr(spec, key) is not None for key in PLACEMENT_KEYS) for spec in specs):
        used = set(hardware(plan))
        nodes = {unit.node for unit in units if used.intersection(unit.ids)}
        by_node = plan.platform == "cpu" and all(spec.cpus is None for spec in specs)
        units = [unit for unit in units if (unit.node in nodes if by_node else used.intersection(unit.ids))]
    return units


def _pools(units: Sequence[Unit], on_cpu: bool, smallest: int) -> Iterator[UnitGroup]:
    count = len(units)
    for ranks in TENSOR_PARALLEL:
        if not on_cpu:
            if count % ranks == 0:
                yield UnitGroup(count, count // ranks, ranks)
            continue
        nodes = len({unit.node for unit in units})
        for replicas in range(1, max(MAX_CPU_REPLICAS, nodes) + 1):
            # On CPU, tensor parallelism is for spanning nodes: within one, a single rank is the faster.
            fits = ranks <= nodes <= replicas * ranks and (replicas * ranks) % nodes == 0
            if (
                fits
                and count // (replicas * ranks) >= smallest
                and (count % replicas == 0 or replicas == nodes)
            ):
                yield UnitGroup(count, replicas, ranks)


def _divisions(units: Sequence[Unit], on_cpu: bool) -> Iterator[list[Sequence[Unit]]]:
    count = len(units)
    yield [units]
    cuts = set(range(1, count))
    if on_cpu:
        node_ends = {cut for cut in cuts if units[cut].node != units[cut - 1].node}
        cuts &= node_ends | {round(share * count) for share in SHARES}
    for cut in sorted(cuts):
        yield [units[:cut], units[cut:]]


def _shapes(
    units: Sequence[Unit], on_cpu: bool, unit: str
) -> Iterator[tuple[EngineLayout, list[Sequence[Unit]]]]:
    """Each with its roles' units."""
    smallest = min(MIN_RANK_CORES, max(1, len(units) // 4))
    for parts in _divisions(units, on_cpu):
        for pools in product(*(_pools(part, on_cpu, smallest) for part in parts)):
            yield EngineLayout(pools, unit), parts
    nodes = [list(members) for _, members in groupby(units, lambda each: each.node)]
    for share in NODE_SHARES if len(nodes) > 1 else ():
        prefill = [each for node in nodes for each in node[: round(share * len(node))]]
        parts = [prefill, [each for each in units if each not in prefill]]
        if all(parts):
            pools = tuple(UnitGroup(len(part), len(nodes), 1) for part in parts)
            yield EngineLayout(pools, unit, on_every_node=True), parts


def _planned(candidate: Topology, testbed: Testbed) -> tuple[Topology, Plan]:
    """`auto` leaves listed CPUs alone. But the search chose these, so they lend as the planner's would."""
    plan = testbed.plan(candidate)
    if plan.platform == "cpu" and candidate.unified is None and candidate.lending.mode == "auto":
        always = candidate.model_copy(
            update={"lending": candidate.lending.model_copy(update={"mode": "always"})}
        )
        with suppress(BadInputError):
            if _lends_within_nodes(lending := testbed.plan(always), testbed.host):
                return always, lending
    return candidate, plan


def _as_topology(
    base: Topology, plan: Plan, layout: EngineLayout, parts: Sequence[Sequence[Unit]]
) -> Topology:
    places = [
        (tuple(chain.from_iterable(unit.ids for unit in part)), pool.replicas, pool.tensor_parallel)
        for part, pool in zip(parts, layout.pools, strict=True)
    ]
    if not layout.is_split:
        return unsplit(base, plan, *places[0])
    prefill = placed(base.prefill or base.unified or RoleSpec(), plan, *places[0])
    decode = placed(base.decode or base.unified or RoleSpec(), plan, *places[1])
    return base.model_copy(update={"prefill": prefill, "decode": decode, "unified": None})


def list_layouts(
    topology: Topology, testbed: Testbed, *, tuned_steps: bool = False
) -> dict[EngineLayout, Topology]:
    """The file's own layout first, and then every other that the planner accepts.

    With `tuned_steps`, each unsplit one is listed twice. The size of its steps is left to a StepTuner.
    """
    plan = testbed.plan(topology)
    units = _units(topology, plan, testbed)
    own = layout_of(plan, testbed)
    layouts = {own: topology}
    for layout, parts in _shapes(units, plan.platform == "cpu", own.unit):
        try:
            candidate, its_plan = _planned(_as_topology(topology, plan, layout, parts), testbed)
        except BadInputError:
            continue
        # Where a share does not divide along its NUMA nodes, the planner leaves cores idle.
        if (planned := layout_of(its_plan, testbed)) == layout and not layout.resembles(own):
            layouts[planned] = candidate
    if own.is_split and not {i for unit in units for i in unit.ids}.issuperset(hardware(plan)):
        # The search divides P-cores only. A split that also has the E-cores needs a rival that has them too.
        rival = unsplit(topology, plan, hardware(plan), len(plan.instances), 1)
        with suppress(BadInputError):
            layouts.setdefault(layout_of(testbed.plan(rival), testbed), rival)
    for layout, candidate in list(layouts.items()) if tuned_steps else ():
        with suppress(BadInputError):
            if not layout.is_split and takes_small_steps(candidate, testbed):
                layouts[replace(layout, tuned_steps=True)] = candidate
    return layouts
