"""Examine this machine: its engine, a topology, and what runs on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pdctl.doctor.facts import Facts, recording_failure
from pdctl.doctor.live.deep import probe_deeply
from pdctl.doctor.live.quick import quick_facts
from pdctl.doctor.live.system import leftover_engines
from pdctl.doctor.log_line import LogLine
from pdctl.doctor.pasted.excerpt import read_log
from pdctl.doctor.pasted.reading import read_blocks
from pdctl.engine.environment import Engine
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.locate import find_python
from pdctl.errors import PdctlError
from pdctl.host.detect import detect
from pdctl.host.machine import Host
from pdctl.plan.advice import Advice, AdvisedError
from pdctl.plan.result import Plan
from pdctl.topology.schema import Topology

Planner = Callable[[Topology, Host, Engine], tuple[Plan, frozenset[int]]]  # also gives the busy ports


def examine(
    python: str | None, topology: Topology | None, planner: Planner, deployments: Sequence[Mapping[str, Any]]
) -> Iterator[Facts]:
    """The quick facts; and then, if there is an engine, those with the deeper probes' as well."""
    refusals = {}
    advice: Sequence[Advice] = ()
    host, engine, plan, busy = detect(), None, None, frozenset[int]()
    found = find_python(python or (topology.engine.python if topology else None))
    found = found or next((status["python"] for status in deployments if status["python"]), None)
    try:
        if found is None:
            raise PdctlError(
                "no vLLM is named or installed", "Run `pdctl install`, or name one with --python."
            )
        engine = inspect_engine(found, ucx=True)
    except PdctlError as error:
        refusals["engine"] = error.message, error.fix
    if topology and engine:
        try:
            plan, busy = planner(topology, host, engine)
        except PdctlError as error:
            refusals["topology"] = error.message, error.fix
            advice = error.advice if isinstance(error, AdvisedError) else ()

    facts = quick_facts(host, engine, topology, plan)
    intent = replace(facts.intent, advised=tuple(each.change for each in advice if each.change))
    failed = facts.failed_probes
    if plan:
        intent = replace(intent, taken_ports=tuple(busy & {plan.proxy.port}), warnings=plan.warnings)
        if any(status["name"] == plan.name for status in deployments):
            intent = replace(intent, node_kv_bytes={})  # its caches have their memory already
    facts = replace(facts, intent=intent, deployments=tuple(deployments), refusals=refusals)
    with recording_failure("processes", failed):
        facts = replace(facts, machine=replace(facts.machine, leftover_engines=leftover_engines()))
    with recording_failure("logs", failed):
        facts = replace(facts, lines=tuple(_instance_logs(facts)))
    yield facts
    if engine:
        with recording_failure("imports", failed):
            facts = probe_deeply(facts, engine)
        yield facts


def _instance_logs(facts: Facts) -> Iterator[LogLine]:
    for name, instance in facts.instances.items():
        if Path(instance["log"]).is_file():
            lines = read_log(name, read_blocks(instance["log"]))
            yield from (replace(line, log=name) for line in lines)
