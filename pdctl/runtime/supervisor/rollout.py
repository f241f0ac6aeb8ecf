"""Restart and reload: change a serving deployment, one engine at a time."""

from contextlib import suppress
from dataclasses import replace

from pdctl.errors import BadInputError, PdctlError
from pdctl.plan.command.defaults import proxy_settings
from pdctl.proxy.settings import read_api_key
from pdctl.runtime.handoff import Report, Source
from pdctl.runtime.inputs import Inputs, survey
from pdctl.runtime.supervisor import diff as changes
from pdctl.runtime.supervisor.diff import Step
from pdctl.runtime.supervisor.fleet import Fleet
from pdctl.runtime.system import tmpfs as storage


async def restart(fleet: Fleet, name: str | None, report: Report) -> None:
    if name == "proxy":
        report("Restarting the proxy")
        return await fleet.start_proxy(fleet.inputs.topology, fleet.plan)
    names = [each.name for each in fleet.members.values() if name in (None, each.name, each.role)]
    if not names:
        raise BadInputError(
            f"{fleet.record.name} has no instance {name!r}",
            f"Choose one of: {', '.join(fleet.members)}, proxy.",
        )
    # Those that serve nothing go first, so that they can stand in for the others.
    for member in sorted((fleet.members[name] for name in names), key=lambda each: each.is_serving):
        report(f"Draining {member.name}")
        await fleet.retire(member)
        report(f"Restarting {member.name}")
        member.failures = []
        member.status.restarts += 1
        try:
            await fleet.bring_up(member, may_blame_peers=True)
        except PdctlError as error:
            fleet.keep(member, error)
            raise
        fleet.keep(member)
        report(f"{member.name} is ready")


async def reload(fleet: Fleet, source: Source | None, report: Report) -> None:
    if source is None or source.path is None:
        raise BadInputError(
            "this deployment was not started from a file", "Start it with `pdctl up -t FILE`."
        )
    old_inputs, old_plan = fleet.inputs, fleet.plan
    inputs = _replanned(fleet, source)
    plan = inputs.plan()
    changes.check_plans(old_plan, plan)
    steps = changes.steps(old_plan, plan)
    for line in changes.differences(old_inputs.topology, inputs.topology) or ["Nothing has changed"]:
        report(line)
    storage.grow(plan, fleet.record)
    fleet.hold_ports(old_plan, plan)

    begun: list[Step] = []
    try:
        for step in steps:
            report(f"Step {len(begun) + 1} of {len(steps)}: {step}")
            begun.append(step)
            await _take(fleet, step)
        old_settings, settings = proxy_settings(old_inputs.topology), proxy_settings(inputs.topology)
        if (settings.model_dump(), plan.proxy) != (old_settings.model_dump(), old_plan.proxy):
            report("Handing over to a new proxy")
            await fleet.start_proxy(inputs.topology, plan)
    except PdctlError as error:
        await _roll_back(fleet, begun, report)
        raise PdctlError(f"the reload was rolled back: {error.message}", error.fix) from None
    else:
        fleet.inputs, fleet.plan = inputs, plan
        status = fleet.record.status
        status.warnings = [
            *plan.warnings,
            *(each for each in status.warnings if each not in old_plan.warnings),
        ]
        with suppress(PdctlError):  # the proxy's default then holds
            await fleet.measure_split()
        await fleet.proxy.sync()
    finally:
        fleet.hold_ports(fleet.plan)


def _replanned(fleet: Fleet, source: Source) -> Inputs:
    """With the host as it was at the start: a fresh look would count our own memory as taken."""
    topology = source.load()
    changes.check_topologies(fleet.inputs.topology, topology)
    read_api_key(topology.proxy.api_key_file)
    old, fresh = fleet.inputs.site, survey(topology.name)
    # Ports that were passed over at the start still are, so that running engines keep theirs.
    site = replace(old, busy_ports=old.busy_ports | fresh.busy_ports | fresh.neighbour_ports)
    return replace(fleet.inputs, topology=topology, site=site)


async def _take(fleet: Fleet, step: Step) -> None:
    if step.old:
        await fleet.retire(fleet.members[step.old.name])
    if step.new:
        member = fleet.add(step.new)
        member.status.restarts += bool(step.old)
        await fleet.bring_up(member, may_blame_peers=False)
        fleet.keep(member)
    elif step.old:
        del fleet.members[step.old.name]


async def _roll_back(fleet: Fleet, begun: list[Step], report: Report) -> None:
    for step in (each.reversed() for each in reversed(begun)):
        report(f"Rolling back: {step}")
        try:
            await _take(fleet, step)
        except PdctlError as error:
            assert step.new
            fleet.keep(fleet.members[step.new.name], error)
