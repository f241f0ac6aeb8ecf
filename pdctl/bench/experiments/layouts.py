"""The ways to divide a machine between engines, for `--compare` and for `tune`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, product

from pdctl.bench.experiments.lineup import with_args
from pdctl.bench.experiments.steps import takes_small_steps
from pdctl.bench.experiments.testbed import Testbed
from pdctl.engine.settings import full_name
from pdctl.errors import BadInputError
from pdctl.plan.result import Instance, Plan
from pdctl.topology.schema import PLACEMENT_KEYS, LendingSpec, RoleSpec, Topology, TransferSpec
from pdctl.topology.script_settings import adopt_script_settings

SHARES = (1 / 8, 1 / 4, 1 / 3, 3 / 8, 1 / 2, 5 / 8, 2 / 3, 3 / 4, 7 / 8)  # of the cores, for prefill
NODE_SHARES = (1 / 2, 1 / 4, 3 / 4)  # of each node, where both roles are on all; lending evens out the rest
MAX_CPU_REPLICAS = 8  # in one role
MIN_RANK_CORES = 4  # where the machine has the cores; each rank also costs a copy or a share of the weights


@dataclass(frozen=True)
class Unit:
    """A physical core with its SMT siblings, or a device."""

    ids: tuple[int, ...]
    node: int = 0
    socket: int = 0
    kind: str = "performance"


@dataclass(frozen=True)
class UnitGroup:
    """The engines of one role."""

    units: int
    replicas: int  # a data-parallel rank counts as one, since it has its own queue and cache
    tensor_parallel: int
    data_parallel: int = 1

    @property
    def engines(self) -> int:
        return self.replicas // self.data_parallel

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
        """The same, but for a core that the planner set aside for the proxy."""
        return (len(self.pools), self.on_every_node) == (len(planned.pools), planned.on_every_node) and all(
            theirs in (ours, replace(ours, units=ours.units - 1))
            for ours, theirs in zip(self.pools, planned.pools, strict=True)
        )

    @property
    def name(self) -> str:
        """Such as `2P:1D, 16+48 cores, TP 1+2`."""
        engines = ":".join(f"{pool.engines}{role}" for pool, role in zip(self.pools, "PD", strict=False))
        units = "+".join(str(pool.units) for pool in self.pools)
        name = f"{engines if self.is_split else f'{self.pools[0].engines} unsplit'}, {units} {self.unit}"
        name += "" if units == "1" else "s"
        for label, key in (("TP", "tensor_parallel"), ("DP", "data_parallel")):
            if max(sizes := [getattr(pool, key) for pool in self.pools]) > 1:
                name += f", {label} {'+'.join(map(str, sizes))}"
        return name + ", on every node" * self.on_every_node + ", tuned steps" * self.tuned_steps


def hardware(plan: Plan, instances: Iterable[Instance] = ()) -> tuple[int, ...]:
    """The devices that these instances use, or else their CPUs. By default, the whole plan's."""
    each = (i.cpus if plan.platform == "cpu" else i.devices for i in instances or plan.instances)
    return tuple(sorted({unit for ids in each for unit in ids}))


class Layouts:
    """The variants of one topology on one machine."""

    def __init__(self, topology: Topology, testbed: Testbed) -> None:
        self._file, self._testbed = topology, testbed
        self._plan = plan = testbed.plan(topology)
        # As a flag, a parallel size or a device mask would contradict each variant's own.
        self._base = adopt_script_settings(topology, plan.platform)
        self._on_cpu = plan.platform == "cpu"
        cores = sorted(testbed.host.cores, key=lambda core: (core.socket, core.node, core.cpus))
        devices = [Unit((device.index,)) for device in testbed.host.devices if device.kind == plan.platform]
        self._units = [Unit(c.cpus, c.node, c.socket, c.kind) for c in cores] if self._on_cpu else devices
        self.used = self._units_of(hardware(plan))
        self.own = self.layout_of(plan)

    def layout_of(self, plan: Plan) -> EngineLayout:
        roles = [[i for i in plan.instances if i.role == role] for role in ("prefill", "decode", "unified")]
        parts = [(self._units_of(hardware(plan, role)), len(role), role[0]) for role in roles if role]
        pools = tuple(
            UnitGroup(len(units), count * first.data_parallel, first.tensor_parallel, first.data_parallel)
            for units, count, first in parts
        )
        if not self._on_cpu or len(pools) == 1:
            return EngineLayout(pools, "core" if self._on_cpu else "device")
        nodes = [{unit.node for unit in units} for units, _, _ in parts]
        sockets = [{unit.socket for unit in units} for units, _, _ in parts]
        homes = sockets if len(self._testbed.host.sockets) > 1 else nodes
        on_every_node = nodes[0] == nodes[1] and len(nodes[0]) > 1 and self._lends_within_nodes(plan)
        return EngineLayout(pools, "core", on_every_node, role_a_socket=homes[0].isdisjoint(homes[1]))

    def rival(self, *, one_engine: bool) -> tuple[EngineLayout, Topology]:
        """Plain engines on the file's hardware, as near to its own shape as the planner accepts."""
        ranks = sum(pool.replicas * pool.tensor_parallel for pool in self.own.pools)

        def distance(pool: UnitGroup) -> tuple[int, int, int]:
            return (
                abs(pool.engines - len(self._plan.instances)),
                abs(pool.replicas * pool.tensor_parallel - ranks),
                abs(pool.tensor_parallel - self.own.pools[-1].tensor_parallel),
            )

        refusals = []
        for pool in sorted(self._pools(self.used), key=distance):
            if (pool.engines == 1) == one_engine:
                rival = self._as_topology([pool], [hardware(self._plan)])
                try:
                    # One copy of the weights may fit in a dtype in which two do not.
                    if self._testbed.plan(rival).dtype != self._plan.dtype:
                        rival = with_args(rival, {"dtype": self._plan.dtype})
                    return self.layout_of(self._testbed.plan(rival)), rival
                except BadInputError as error:
                    refusals.append(error)
        raise refusals[0] if refusals else BadInputError(f"there is only one {self.own.unit}")

    def to_search(self, *, tuned_steps: bool = False) -> dict[EngineLayout, Topology]:
        """The file's own layout first, and then every other that the planner accepts.

        With `tuned_steps`, each unsplit one is listed twice. The size of its steps is left to a StepTuner.
        """
        units, layouts = self._units_to_divide(), {self.own: self._file}
        for layout, parts in self._shapes(units):
            ids = [[i for unit in part for i in unit.ids] for part in parts]
            with suppress(BadInputError):
                candidate, plan = self._with_lending(self._as_topology(layout.pools, ids))
                # Where a share does not divide along its NUMA nodes, the planner leaves cores idle.
                if (planned := self.layout_of(plan)) == layout and not layout.resembles(self.own):
                    layouts[planned] = candidate
        if self.own.is_split and not set(units).issuperset(self.used):
            # The search divides P-cores only. A split that also has E-cores needs a rival that has them too.
            with suppress(BadInputError):
                layouts.setdefault(*self.rival(one_engine=False))
        for layout, candidate in list(layouts.items()) if tuned_steps else ():
            with suppress(BadInputError):
                if not layout.is_split and takes_small_steps(candidate, self._testbed):
                    layouts[replace(layout, tuned_steps=True)] = candidate
        return layouts

    def _units_of(self, ids: Iterable[int]) -> list[Unit]:
        wanted = set(ids)
        return [unit for unit in self._units if not wanted.isdisjoint(unit.ids)]

    def _lends_within_nodes(self, plan: Plan) -> bool:
        reaches = [self._units_of((*i.cpus, *i.borrow_cpus)) for i in plan.instances if i.borrow_cpus]
        return bool(reaches) and all(len({(u.node, u.kind) for u in reach}) == 1 for reach in reaches)

    def _units_to_divide(self) -> list[Unit]:
        """Where the file places every role, only that hardware. Otherwise the whole machine."""
        units, specs = self._units, self._base.roles.values()
        if all(any(getattr(spec, key) is not None for key in PLACEMENT_KEYS) for spec in specs):
            nodes = {unit.node for unit in self.used}
            by_node = self._on_cpu and all(spec.cpus is None for spec in specs)
            units = [unit for unit in units if unit.node in nodes] if by_node else self.used
        return [unit for unit in units if unit.kind == "performance"]

    def _pools(self, units: Sequence[Unit]) -> Iterator[UnitGroup]:
        """Each way to fill `units` with one role's engines. Data parallelism is the file's to choose."""
        count, has_dp = len(units), any(pool.data_parallel > 1 for pool in self.own.pools)
        # On CPU, tensor parallelism is for spanning nodes: within one, a single rank is the faster.
        for ranks in range(1, (len({unit.node for unit in units}) if self._on_cpu else count) + 1):
            for replicas in range(1, count // ranks + 1):
                for size in range(1, replicas + 1) if has_dp else (1,):
                    if replicas % size == 0 and (self._on_cpu or replicas * ranks == count):
                        yield UnitGroup(count, replicas, ranks, size)

    def _even_pools(self, units: Sequence[Unit], smallest: int) -> Iterator[UnitGroup]:
        """Those worth a search: on CPUs, ranks of `smallest` cores or more, spread evenly over the nodes."""
        nodes = len({unit.node for unit in units})
        for pool in self._pools(units):
            ranks = pool.replicas * pool.tensor_parallel
            is_even = ranks % nodes == 0 and (pool.units % pool.replicas == 0 or pool.replicas == nodes)
            is_large = pool.units // ranks >= smallest and pool.replicas <= max(MAX_CPU_REPLICAS, nodes)
            if 1 in (pool.engines, pool.data_parallel) and (not self._on_cpu or (is_even and is_large)):
                yield pool

    def _shapes(self, units: list[Unit]) -> Iterator[tuple[EngineLayout, list[list[Unit]]]]:
        """Each with its roles' units."""
        count, cuts = len(units), set(range(1, len(units)))
        smallest = min(MIN_RANK_CORES, max(1, count // 4))
        if self._on_cpu:
            node_ends = {cut for cut in cuts if units[cut].node != units[cut - 1].node}
            cuts &= node_ends | {round(share * count) for share in SHARES}
        for parts in [[units], *([units[:cut], units[cut:]] for cut in sorted(cuts))]:
            for pools in product(*(self._even_pools(part, smallest) for part in parts)):
                yield EngineLayout(pools, self.own.unit), parts
        nodes = [list(members) for _, members in groupby(units, lambda each: each.node)]
        for share in NODE_SHARES if len(nodes) > 1 else ():
            prefill = [each for node in nodes for each in node[: round(share * len(node))]]
            parts = [prefill, [each for each in units if each not in prefill]]
            if all(parts):
                pools = tuple(UnitGroup(len(part), len(nodes), 1) for part in parts)
                yield EngineLayout(pools, self.own.unit, on_every_node=True), parts

    def _with_lending(self, candidate: Topology) -> tuple[Topology, Plan]:
        """`auto` leaves listed CPUs alone. But the search chose these, so they lend like the planner's."""
        plan = self._testbed.plan(candidate)
        if self._on_cpu and candidate.unified is None and candidate.lending.mode == "auto":
            lending = candidate.lending.model_copy(update={"mode": "always"})
            always = candidate.model_copy(update={"lending": lending})
            with suppress(BadInputError):
                if self._lends_within_nodes(its_plan := self._testbed.plan(always)):
                    return always, its_plan
        return candidate, plan

    def _as_topology(self, pools: Sequence[UnitGroup], ids: Sequence[Sequence[int]]) -> Topology:
        specs = list(self._base.roles.values())
        first, last = specs[0], specs[-1]
        roles = {"prefill": first, "decode": last}
        update: dict[str, object] = dict.fromkeys(("prefill", "decode", "unified"))
        if len(pools) == 1:
            # Only the settings that both roles share: one role's own would slow the other half of the work.
            theirs = self._base.settings(list(self._base.roles)[-1])
            args = {
                key: value for key, value in first.args.items() if theirs.flags.get(full_name(key)) == value
            }
            env = {key: value for key, value in first.env.items() if theirs.env.get(key) == value}
            # But it drafts tokens if decode does, or a split would be credited with that gain.
            args |= {key: value for key, value in theirs.flags.items() if key.startswith("spec")}
            roles = {"unified": RoleSpec(args=args, env=env, kv_cache=last.kv_cache)}
            update |= {"transfer": TransferSpec(), "lending": LendingSpec()}
        for (role, spec), pool, own_ids in zip(roles.items(), pools, ids, strict=True):
            place = {"cpus" if self._on_cpu else "devices": tuple(sorted(own_ids))}
            shape = {
                "replicas": pool.engines,
                "tensor_parallel": pool.tensor_parallel,
                "data_parallel": pool.data_parallel if pool.data_parallel > 1 else None,
            }
            update[role] = spec.model_copy(update={**dict.fromkeys(PLACEMENT_KEYS), **place, **shape})
        return self._base.model_copy(update=update)
