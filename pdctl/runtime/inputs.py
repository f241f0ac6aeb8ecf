"""Gather what planning needs from the live system."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pdctl.engine.capability_probe import capabilities_of, module_exists
from pdctl.engine.connector_copy import connector_dir
from pdctl.engine.environment import Engine
from pdctl.engine.hub import download_model, download_reference, resolve_model, stamp_of
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.locate import find_python
from pdctl.engine.model import Model
from pdctl.engine.speed_probe import with_speeds
from pdctl.engine.ucx import probe_transports
from pdctl.engine.versions import assumed_engine
from pdctl.errors import PdctlError
from pdctl.host.detect import detect
from pdctl.host.machine import Host
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.forecast.speed import EngineSpeed
from pdctl.plan.inputs.faults import own_modules
from pdctl.plan.inputs.result import Inputs as PlannerInputs
from pdctl.plan.inputs.stage import read_inputs
from pdctl.plan.outlook import lone_speed
from pdctl.plan.planner import make_plan
from pdctl.plan.result import Plan, Site
from pdctl.runtime.drafts import model_source, read_checkpoint, with_drafts
from pdctl.runtime.store.disk_cache import check_folder
from pdctl.runtime.store.state_file import load_running
from pdctl.runtime.system.ports import busy_ports, reserved_ports
from pdctl.topology.schema import Topology
from pdctl.topology.script_settings import adopt_script_settings


@dataclass(frozen=True)
class Inputs:
    topology: Topology
    host: Host
    engine: Engine
    model: Model
    site: Site

    def plan(self) -> Plan:
        return make_plan(self.topology, self.host, self.engine, self.model, self.site)

    def as_read_for(self, plan: Plan) -> PlannerInputs:
        """What the planner's first stage made of them, on its way to that plan."""
        topology = adopt_script_settings(self.topology, plan.platform)
        return read_inputs(topology, self.host, self.engine, self.model, self.site, self.host.arch)

    def last_engine_speed(self) -> EngineSpeed:
        """As forecast for a lone request."""
        plan = self.plan()
        return lone_speed(self.as_read_for(plan), plan, plan.instances[-1])


def survey(name: str) -> Site:
    """The surroundings of deployment `name`. Its own ports count as free, so that its plan is stable."""
    running = load_running()
    others = [record for record in running if record.name != name]
    own_ports = {port for record in running if record.name == name for port in record.ports}
    return Site(
        connector_dir=str(connector_dir()),
        user_id=os.geteuid(),
        busy_ports=busy_ports() - own_ports,
        neighbour_ports=reserved_ports() - own_ports,
        neighbour_cpus={
            record.name: tuple(sorted({cpu for each in record.status.instances for cpu in each.cpus}))
            for record in others
        },
        inherited_env=dict(os.environ),
    )


def with_answers(inputs: Inputs, report: Callable[[str], None] = lambda _: None) -> Inputs:
    """With what only the engine's own Python can say."""
    topology, engine = (
        inputs.topology,
        replace(inputs.engine, capabilities=capabilities_of(inputs.engine, report)),
    )
    modules = (
        (name, topology.settings(role).env) for role in topology.roles for name in own_modules(topology, role)
    )
    missing = frozenset(name for name, env in modules if not module_exists(engine, name, env))
    inputs = replace(inputs, engine=replace(engine, missing_modules=missing))
    if not CONNECTORS[inputs.plan().transfer.connector].uses_nixl:  # the probe of UCX takes a moment
        return inputs
    return replace(inputs, engine=replace(inputs.engine, ucx_transports=probe_transports(engine.python)))


def with_timings(inputs: Inputs, report: Callable[[str], None], *, again: bool = False) -> Inputs:
    """With the speeds of the engine's kernels, on the cores that an untimed plan uses in one NUMA node."""
    plan, host = inputs.plan(), inputs.host
    if plan.platform != "cpu" or inputs.engine.build != "cpu":
        return inputs
    planned = {cpu for each in plan.instances for cpus in each.rank_cpus for cpu in cpus}
    cores = [core for core in host.cores if planned.intersection(core.cpus)]
    node_kinds = Counter((core.node, core.kind) for core in cores)
    # Efficiency cores are timed only where the plan has no others.
    chosen = max(node_kinds, key=lambda each: (each[1] == "performance", node_kinds[each]))
    cpus = [core.cpus[0] for core in cores if (core.node, core.kind) == chosen]
    taken = {cpu for record in load_running() for each in record.status.instances for cpu in each.cpus}
    obstacle = None
    if taken.intersection(cpus):  # timing would slow it, and be slowed by it
        obstacle = "a deployment is running on the planned cores"
    elif os.environ.get("PDCTL_MEASURE") == "0" and not again:
        obstacle = "PDCTL_MEASURE is 0"
    machine = (host.cpu_model, sorted(host.flags), len(host.nodes), os.cpu_count(), chosen[1])
    preload = {**os.environ, **plan.instances[0].env}.get("LD_PRELOAD", "")
    engine = with_speeds(inputs.engine, machine, cpus, preload, obstacle=obstacle, again=again, report=report)
    return replace(inputs, engine=engine)


def gather(topology: Topology, report: Callable[[str], None] = lambda _: None) -> Inputs:
    """For serving, so nothing is guessed. It downloads nothing."""
    python = find_python(topology.engine.python)
    if python is None:
        raise PdctlError(
            "no vLLM environment was found",
            "Run `pdctl install`, or name your own: --python /path/to/venv/bin/python",
        )
    engine, model = inspect_engine(python), with_drafts(resolve_model(*model_source(topology)), topology)
    inputs = with_answers(Inputs(topology, detect(), engine, model, survey(topology.name)), report)
    return with_timings(inputs, report)


def fetch(inputs: Inputs, report: Callable[[str], None] = lambda _: None) -> Inputs:
    """With all that it names on the hub downloaded. Only then are its stamps final."""
    topology, model = inputs.topology, inputs.model
    absent = [each for each, version in model.references.items() if version.commit and not version.snapshot]
    if model.path and not absent:
        return inputs
    if model.path is None:
        report(f"Fetching {topology.model}")
        model = download_model(*model_source(topology))
    for reference in absent:
        report(f"Fetching {reference.name}")
        download_reference(reference, topology.engine.env)
    return replace(inputs, model=with_drafts(model, topology))


def changed_files(inputs: Inputs) -> list[str]:
    """The local files and folders whose content is no longer what was planned for. It reads no weights."""
    model = inputs.model
    versions = {model.name: model.version, **{each.name: known for each, known in model.references.items()}}
    stamps = {name: version.local_stamp for name, version in versions.items() if version.local_stamp}
    return [name for name, stamp in stamps.items() if stamp_of(name) != stamp]


def estimate(
    topology: Topology,
    *,
    sysroot: Path | None = None,
    adapt: Callable[[Site], Site] | None = None,
    measure: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> Inputs:
    """As far as they can be known, even with no engine and no access to the model.

    With `measure`, the kernels are timed even if they have been before.
    """
    host = detect(sysroot)
    # This machine's engine and ports say nothing about another's.
    python = find_python(topology.engine.python) if topology.engine.python or not sysroot else None
    engine = inspect_engine(python) if python else assumed_engine(None)
    if sysroot:
        engine = replace(engine, why_no_speeds="the plan is for another machine")
    site = Site(str(connector_dir()), os.geteuid()) if sysroot else survey(topology.name)
    model = read_checkpoint(topology)
    inputs = Inputs(topology, host, engine, model, adapt(site) if adapt else site)
    if not python:
        return inputs
    inputs = with_answers(inputs, report)
    return inputs if sysroot else with_timings(inputs, report, again=measure)


def preview(topology: Topology, **options: Any) -> tuple[Plan, Host]:
    inputs = estimate(topology, **options)
    plan = inputs.plan()
    if plan.disk_cache and not options.get("sysroot"):
        check_folder(plan.disk_cache)
    return plan, inputs.host
