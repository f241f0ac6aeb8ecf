"""The facts that can be had in a moment, without importing torch."""

import os
from collections import Counter
from collections.abc import Mapping

from pdctl.doctor.facts import BuildTarget, Facts, Intent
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
    if engine is None:
        return Facts(env=env, machine=read_machine(host, None, env), intent=_intent(plan))
    targets = read_targets(engine)
    platform = plan.platform if plan else _platform(engine, targets)
    return Facts(
        platform=platform,
        python_version=engine.python_version,
        packages=engine.packages,
        targets=targets,
        env=env,
        machine=read_machine(host, platform, env),
        installation=read_installation(engine, env),
        intent=_intent(plan),
    )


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
            by_node[node] += instance.kv_cache_bytes * instance.tensor_parallel // len(instance.memory_nodes)
    return Intent(connector=plan.transfer.connector, node_kv_bytes=by_node)
