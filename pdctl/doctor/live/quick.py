"""The facts that can be had in a moment, without importing torch."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from pdctl.doctor.facts import BuildTarget, Facts, Installation, Intent, recording_failure
from pdctl.doctor.live.libraries import read_installation, read_targets
from pdctl.doctor.live.system import read_machine
from pdctl.doctor.targets import is_ascend
from pdctl.engine.environment import Build, Engine
from pdctl.host.machine import Host
from pdctl.plan.result import Plan
from pdctl.topology.schema import Topology


def quick_facts(host: Host, engine: Engine | None, topology: Topology | None, plan: Plan | None) -> Facts:
    env = {**os.environ, **(topology.engine.env if topology else {})}
    for instance in plan.instances if plan else ():
        env.update(instance.env)
    failed: dict[str, str] = {}
    facts = Facts(env=env, intent=_intent(plan), failed_probes=failed)
    if engine:
        facts = replace(facts, python_version=engine.python_version, packages=engine.packages)
        with recording_failure("builds", failed):
            facts = replace(facts, targets=read_targets(engine))
        facts = replace(facts, platform=plan.platform if plan else _platform(engine, facts.targets))
        facts = replace(facts, installation=Installation(engine.python, engine.site_dirs))
        with recording_failure("installation", failed):
            facts = replace(facts, installation=read_installation(engine, env))
    with recording_failure("machine", failed):
        facts = replace(facts, machine=read_machine(host, facts.platform, env))
    return facts


def _platform(engine: Engine, targets: Mapping[str, BuildTarget]) -> Build | None:
    """A torch other than PyPI's was chosen on purpose; so was a vLLM other than PyPI's."""
    if is_ascend(engine.packages):
        return "ascend"
    builds = [targets[name].build for name in ("vllm", "torch") if name in targets]
    return next((build for build in builds if build != "cuda"), "cuda" if builds else None)


def _intent(plan: Plan | None) -> Intent:
    if plan is None:
        return Intent()
    by_node: Counter[int] = Counter()
    for instance in plan.instances:
        for node in instance.memory_nodes:
            by_node[node] += (
                instance.kv_cache_bytes
                * instance.tensor_parallel
                * instance.data_parallel
                // len(instance.memory_nodes)
            )
    return Intent(connector=plan.transfer.connector, node_kv_bytes=by_node)
