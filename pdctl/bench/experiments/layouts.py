"""The ways to divide a machine between engines."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product

from pdctl.bench.experiments.testbed import Testbed, hardware, placed, unsplit
from pdctl.errors import BadInputError
from pdctl.plan.placement.role_cores import CORES_TO_AFFORD_PROXY
from pdctl.plan.result import Instance, Plan
from pdctl.topology.schema import PLACEMENT_KEYS, RoleSpec, Topology

SHARES = (1 / 8, 1 / 4, 1 / 3, 3 / 8, 1 / 2, 5 / 8, 2 / 3, 3 / 4, 7 / 8)  # of the cores, for prefill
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

    @property
    def is_split(self) -> bool:
        return len(self.pools) == 2

    def resembles(self, planned: "EngineLayout") -> bool:
        """The same, but for a core that the planner took from a large pool for the proxy."""
        return len(self.pools) == len(planned.pools) and all(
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
        return name


def units_of(instances: Sequence[Instance], plan: Plan, testbed: Testbed) -> int:
    if plan.platform != "cpu":
        return len({device for instance in instances for device in instance.devices})
    cpus = {cpu for instance in instances for cpu in instance.cpus}
    return sum(not cpus.isdisjoint(core.cpus) for core in testbed.host.cores)


def layout_of(plan: Plan, testbed: Testbed) -> EngineLayout:
    roles = [[i for i in plan.instances if i.role == role] for role in ("prefill", "decode", "unified")]
    pools = [
        UnitGroup(units_of(role, plan, testbed), len(role), role[0].tensor_parallel) for role in roles if role
    ]
    return EngineLayout(tuple(pools), "core" if plan.platform == "cpu" else "device")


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


def list_layouts(topology: Topology, testbed: Testbed) -> dict[EngineLayout, Topology]:
    """The file's own layout first, and then every other that the planner accepts."""
    plan = testbed.plan(topology)
    on_cpu = plan.platform == "cpu"
    units = _units(topology, plan, testbed)
    smallest = min(MIN_RANK_CORES, max(1, len(units) // 4))
    own = layout_of(plan, testbed)
    layouts = {own: topology}
    for parts in _divisions(units, on_cpu):
        for pools in product(*(_pools(part, on_cpu, smallest) for part in parts)):
            layout = EngineLayout(pools, own.unit)
            candidate = _as_topology(topology, plan, layout, parts)
            try:
                planned = layout_of(testbed.plan(candidate), testbed)
            except BadInputError:
                continue
            # Where a share does not divide along its NUMA nodes, the planner leaves cores idle.
            if planned == layout and not layout.resembles(own):
                layouts[layout] = candidate
    if own.is_split and not {i for unit in units for i in unit.ids}.issuperset(hardware(plan)):
        # The search divides P-cores only. A split that also has the E-cores needs a rival that has them too.
        rival = unsplit(topology, plan, hardware(plan), len(plan.instances), 1)
        with suppress(BadInputError):
            layouts.setdefault(layout_of(testbed.plan(rival), testbed), rival)
    return layouts
