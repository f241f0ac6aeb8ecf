"""Dividing a CPU host between the roles.

Replica counts play no part unless cores run short, so changing one role's leaves the other in place.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from pdctl.errors import BadInputError
from pdctl.host.machine import Core, Host
from pdctl.plan.advice import OVERSUBSCRIBE, Advice, AdvisedError, use_unified
from pdctl.plan.candidates.cores import (
    Cores,
    cpus_of,
    memory_node_of,
    ordered,
    speed,
    split_evenly,
)
from pdctl.plan.candidates.named_cores import Region, region_of
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes, count
from pdctl.topology.schema import Role
from pdctl.units import format_cpu_list

CORES_TO_AFFORD_PROXY = 12  # in one NUMA node of the role that gives it up
_SMALLEST_SHARE = 0.3  # a natural boundary that leaves a role less than this is passed over
_BOUNDARIES: tuple[tuple[Callable[[Core], object], str], ...] = (
    (lambda core: core.kind, "prefill is bound by compute, so it gets the P-cores; decode waits on memory"),
    (lambda core: core.socket, "each role has sockets, and so memory channels, of its own"),
    (lambda core: core.node, "each role has NUMA nodes, and so memory channels, of its own"),
)


@dataclass(frozen=True)
class RoleCores:
    roles: Mapping[Role, Cores]
    proxy: Cores  # empty where the machine can't afford it one
    open: Cores  # those that the topology allows either role, and so leaves to the plan to divide


def divide_host(inputs: Inputs, host: Host, notes: Notes) -> RoleCores:
    specs = inputs.roles
    for role, spec in specs.items():
        if spec.devices:
            raise BadInputError(
                f"{role} names devices, but the platform is cpu",
                "Remove `devices`, or set `platform` and install its vLLM with `pdctl install --platform`.",
            )
    needs = {role: (spec.replicas or 1) * _rank_count(inputs, host, role) for role, spec in specs.items()}
    regions = {role: region_of(inputs.topology, role, host, notes) for role in specs}
    regions = {role: _with_memory(region, host, sum(needs.values())) for role, region in regions.items()}
    owned = {role: region.cores for role, region in regions.items()}
    reason = "named in the topology" if all(r.named for r in regions.values()) else "all that is free"
    open_cores: Cores = ()
    if len(owned) == 2:
        owned, reason, open_cores = _part(inputs, host, regions, needs, reason)
    owned = _within_quota(inputs, owned, regions, needs, host, notes)
    proxy = _proxy_core(owned, regions, needs, host)
    owned = {role: tuple(core for core in cores if core not in proxy) for role, cores in owned.items()}
    shares = ", ".join(f"{role} {count(len(cores), 'core')}" for role, cores in owned.items())
    notes.choose("cores", shares, reason)
    return RoleCores(owned, proxy, open_cores)


def _rank_count(inputs: Inputs, host: Host, role: Role) -> int:
    """The ranks of one engine. Left open, they follow the other role's where the cores allow."""
    specs = inputs.roles
    largest = max(spec.tensor_parallel or 1 for spec in specs.values())
    engines = sum((spec.replicas or 1) * (spec.data_parallel or 1) for spec in specs.values())
    follows = inputs.may_share or largest * engines <= len(host.cores)
    return (specs[role].data_parallel or 1) * (specs[role].tensor_parallel or (largest if follows else 1))


def _with_memory(region: Region, host: Host, needed: int) -> Region:
    """A worker takes its memory from its own node, so nodes with none are a last resort."""
    nodes = {node for node in {core.node for core in region.cores} if memory_node_of(host, node) == node}
    cores = tuple(core for core in region.cores if core.node in nodes)
    return region if region.exact or len(cores) < needed else replace(region, cores=cores)


def _part(
    inputs: Inputs, host: Host, regions: Mapping[Role, Region], needs: Mapping[Role, int], reason: str
) -> tuple[dict[Role, Cores], str, Cores]:
    """Each role's cores, why, and those of them that were divided by choice."""
    owned = {role: region.cores for role, region in regions.items()}
    physical = {cpu: core for core in host.cores for cpu in core.cpus}
    claims = {role: {physical[core.cpus[0]] for core in cores} for role, cores in owned.items()}
    common = claims["prefill"] & claims["decode"]
    if not common:
        return owned, reason, ()
    alone = {
        role: tuple(c for c in cores if physical[c.cpus[0]] not in common) for role, cores in owned.items()
    }
    if exact := [role for role, region in regions.items() if region.exact]:
        other: Role = "decode" if exact[0] == "prefill" else "prefill"
        if len(exact) == 1 and alone[other]:
            return {**owned, other: alone[other]}, f"{other} has what {exact[0]} leaves", ()
        if not inputs.may_share:
            raise AdvisedError(
                f"the roles would share the physical cores of CPUs {format_cpu_list(cpus_of(common))}",
                Advice("give each role whole cores, as `pdctl detect` lists them"),
                OVERSUBSCRIBE,
            )
        return owned, reason, ()
    wide: Role
    narrow: Role
    for wide, narrow in (("prefill", "decode"), ("decode", "prefill")):
        if len(alone[wide]) >= needs[wide] and not alone[narrow]:
            return {**owned, wide: alone[wide]}, f"{wide} has what {narrow} leaves", ()
    short = {role: max(needs[role] - len(alone[role]), 0) for role in owned}
    cores = ordered(common)
    if inputs.prefill_cores:
        first, second = inputs.prefill_cores, ordered(common.difference(inputs.prefill_cores))
        reason = "to suit the workload"
    else:
        first, second, reason = _halve(cores, short["prefill"], short["decode"])
    halves: dict[Role, Cores] = {"prefill": first, "decode": second}
    for role in regions:
        share = ordered((*alone[role], *halves[role]))
        # Ranks spin while they wait for each other: two on a core are worse than sharing with the other role.
        if len(share) >= _rank_count(inputs, host, role):
            owned[role] = share
    if len(common) == 1 and not any(alone.values()) and not inputs.may_share:
        raise AdvisedError(
            "prefill and decode need a physical core each, and there is only one",
            use_unified(inputs.topology),
            OVERSUBSCRIBE,
        )
    return owned, reason, cores


def _halve(cores: Cores, prefill_needs: int, decode_needs: int) -> tuple[Cores, Cores, str]:
    if len(cores) == 1 and prefill_needs and decode_needs:
        first, second = split_evenly(cores, 2)
        return first, second, "one core: " + ("both use it" if first == second else "each has an SMT sibling")
    lowest, highest = prefill_needs, len(cores) - decode_needs
    middle = len(cores) // 2
    for key, reason in _BOUNDARIES:
        cuts = [
            i for i, (a, b) in enumerate(pairwise(cores), 1) if key(a) != key(b) and lowest <= i <= highest
        ]
        cut = min(cuts, key=lambda i: abs(i - middle), default=0)
        first, second = cores[:cut], cores[cut:]
        # Either measure will do: two P-cores are a fair share beside eight E-cores.
        if any(min(size(first), size(second)) >= _SMALLEST_SHARE * size(cores) for size in (len, speed)):
            return first, second, reason
    cut = min(max(middle, lowest), highest) if lowest <= highest else middle
    return cores[:cut], cores[cut:], "there is no socket or node for each role, so the cores are split"


def _within_quota(
    inputs: Inputs,
    owned: dict[Role, Cores],
    regions: Mapping[Role, Region],
    needs: Mapping[Role, int],
    host: Host,
    notes: Notes,
) -> dict[Role, Cores]:
    """More threads than the cgroup's quota would all be stopped together, for part of every period."""
    if host.cpu_quota is None or host.cpu_quota >= sum(map(len, owned.values())):
        return owned
    notes.warn(
        f"the CPU quota is {host.cpu_quota:g} CPUs: the roles get only the cores that it can keep busy"
    )
    weights = {role: len(cores) if inputs.prefill_cores else 1 for role, cores in owned.items()}
    shares = {role: int(host.cpu_quota * weight / sum(weights.values())) for role, weight in weights.items()}
    return {
        role: cores if regions[role].exact else cores[: max(shares[role], needs[role])]
        for role, cores in owned.items()
    }


def _proxy_core(
    owned: Mapping[Role, Cores], regions: Mapping[Role, Region], needs: Mapping[Role, int], host: Host
) -> Cores:
    taken = {cpu for cores in owned.values() for cpu in cpus_of(cores)}
    if spare := [core for core in ordered(host.cores) if taken.isdisjoint(core.cpus)]:
        return (spare[0],)
    # A slow core will do, and a node's last core is left for NIXL, which moves a thread there.
    for role in sorted(owned, key=lambda role: owned[role][-1].kind == "performance"):
        cores = owned[role]
        first = next((core for core in cores if core.kind == "efficiency"), cores[0])
        affordable = sum(core.node == first.node for core in cores) >= CORES_TO_AFFORD_PROXY
        if affordable and not regions[role].exact and len(cores) > needs[role]:
            return (first,)
    return ()
