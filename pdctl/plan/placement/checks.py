"""A last look at the placements: refusing or admitting what is shared, and what is wasted."""

from collections.abc import Sequence

from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement.result import Placed, Placement
from pdctl.plan.platforms.cpu import instruction_set
from pdctl.units import format_cpu_list, format_size


def review(placed: Placed, host: Host, notes: Notes) -> None:
    inputs, placements = placed.candidate.inputs, placed.placements
    if shared := format_cpu_list(placed.shared_cpus):
        if not inputs.may_share:
            raise BadInputError(
                f"several engines would share the physical cores of CPUs {shared}",
                "Use fewer replicas, or give each role whole cores. "
                "Or set `oversubscribe: true` to let them share.",
            )
        notes.warn(f"engines share the physical cores of CPUs {shared}, so they will slow each other down")
    used = {cpu for placement in placements for cpu in placement.cpus}
    for name, cpus in inputs.site.neighbour_cpus.items():
        if common := format_cpu_list(used.intersection(cpus)):
            notes.warn(f"the running deployment {name} also uses CPUs {common}, so both will be slower")
    if len(host.nodes) > 1 and not host.may_bind_memory:
        notes.warn(
            "memory can't be bound to NUMA nodes here; a container needs `--cap-add SYS_NICE` for that"
        )
    for tool, what, present in (
        ("numactl", "memory", host.has_numactl),
        ("taskset", "CPUs", host.has_taskset),
    ):
        if not present:
            notes.warn(f"without {tool}, `up` binds the engines' {what} itself; `plan --shell` can't")
    offloaded = sum(inputs.user.connectors.stacks[placement.role].host_bytes for placement in placements)
    free = sum(node.available_bytes for node in host.nodes)
    if offloaded > (free := min(free, host.memory_limit_bytes or free)):
        notes.warn(
            f"each engine offloads KV to host memory of its own, {format_size(offloaded)} in all, "
            f"but only {format_size(free)} is free"
        )
    if inputs.on_cpu:
        _review_threads(host, placements, notes)
    else:
        _review_devices(placed, notes)


def _review_devices(placed: Placed, notes: Notes) -> None:
    for device in sorted(placed.device_users):
        total = sum(placed.device_share(each) for each in placed.placements if device in each.devices)
        if round(total, 3) > 1:
            notes.warn(
                f"`gpu-memory-utilization` is each engine's own share, and adds up to {total:.2g} "
                f"on device {device}: an engine that finds less than its share free won't start"
            )


def _review_threads(host: Host, placements: Sequence[Placement], notes: Notes) -> None:
    node_of = {cpu: core.node for core in host.cores for cpu in core.cpus}
    for placement in placements:
        for rank in placement.ranks:
            if (node := node_of[rank.cpus[0]]) != rank.memory_node:
                notes.warn(
                    f"NUMA node {node} has no memory, so {placement.name} uses node {rank.memory_node}'s"
                )
    if kernels := instruction_set(host):
        notes.choose("kernels", kernels, "the widest vector instructions of this CPU")
    elif host.arch == "x86_64" and host.flags:
        notes.warn("this CPU lacks AVX2, which vLLM's CPU kernels need")
    sizes = sorted({len(rank.cpus) for placement in placements for rank in placement.ranks})
    threads = f"{' or '.join(map(str, sizes))} a rank"
    notes.choose(
        "OpenMP threads", threads, "one for each physical core, within one NUMA node and one kind of core"
    )
    if any(placement.service_cpus for placement in placements):
        notes.choose("API servers", "on cores of their own", "so that they never hold up an OpenMP team")
    if polling := sum(len(placement.ranks) for placement in placements if placement.poll_cores):
        notes.choose("NIXL", count(polling, "core"), "each rank's polling thread spins, even when idle")
