"""A first topology for a machine: short, commented, and known to give a plan."""

import json
import re
from collections.abc import Callable

from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.connectors import SELECTABLE
from pdctl.plan.result import Instance, Plan
from pdctl.topology.dump import exact_size
from pdctl.topology.schema import RoleSpec, Topology
from pdctl.units import format_cpu_list


def write_starter(topology: Topology, preview: Callable[[Topology], tuple[Plan, Host]]) -> tuple[str, Plan]:
    """The file's text, and its plan. A machine too small to split gets one unified engine."""
    remark = []
    try:
        plan, host = preview(topology)
    except BadInputError:
        plan, host = preview(topology.model_copy(update={"unified": RoleSpec()}))
        remark = ["# This machine has no room for separate prefill and decode engines."]
    lines = [
        "# Check it with `pdctl plan -t FILE`, and run it with `pdctl up -t FILE`.",
        "version: 1",
        f"name: {_scalar(topology.name)}",
        f"model: {_scalar(topology.model)}",
        f"platform: {plan.platform}",
        *remark,
    ]
    for role in dict.fromkeys(instance.role for instance in plan.instances):
        mine = [instance for instance in plan.instances if instance.role == role]
        lines += ["", f"{role}:", *(f"  {line}" for line in _role(mine, plan, host))]
    lines += ["", "engine:"]
    if topology.engine.python:
        lines.append(f"  python: {_scalar(topology.engine.python)}")
    lines += ["  args:  # any vLLM flag; the comments show what pdctl chose", f"    # dtype: {plan.dtype}"]
    lines += [f"    # max-model-len: {plan.max_model_len}", ""]
    if plan.transfer.connector in SELECTABLE:
        lines.append(f"# transfer: {{connector: {plan.transfer.connector}}}")
    lines.append(f"# proxy: {{host: {plan.proxy.host}, port: {plan.proxy.port}}}")
    return "\n".join(lines) + "\n", plan


def _role(mine: list[Instance], plan: Plan, host: Host) -> list[str]:
    shape = [f"replicas: {len(mine)}", f"tensor_parallel: {mine[0].tensor_parallel}"]
    if plan.model_assumed:
        shape = [f"# {line}" for line in shape]
    lines = [_place(mine, plan, host), *shape]
    if size := mine[0].kv_cache_bytes:
        lines.append(f"# kv_cache: {exact_size(size)}  # for each rank")
    return lines


def _place(mine: list[Instance], plan: Plan, host: Host) -> str:
    """The widest unit that the role has to itself. CPU numbers suit no other machine: a comment."""
    if devices := sorted(device for instance in mine for device in instance.devices):
        return f"devices: {devices}"
    cpus = {cpu for instance in mine for cpu in instance.cpus}
    others = {cpu for instance in plan.instances if instance.role != mine[0].role for cpu in instance.cpus}
    own = [core for core in host.cores if cpus.intersection(core.cpus)]
    theirs = [core for core in host.cores if others.intersection(core.cpus)]
    sockets, nodes = {core.socket for core in own}, {core.node for core in own}
    if theirs and len(sockets) == 1 and sockets.isdisjoint(core.socket for core in theirs):
        return f"socket: {min(sockets)}"
    if theirs and nodes.isdisjoint(core.node for core in theirs):
        return f"numa: {sorted(nodes)}"
    return f'# cpus: "{format_cpu_list(cpus)}"'


def _scalar(text: str) -> str:
    """Quoted, unless YAML is sure to read it as text."""
    is_plain = re.fullmatch(r"[A-Za-z/][\w./-]*[/-][\w./-]*", text, re.ASCII)
    return text if is_plain else json.dumps(text, ensure_ascii=False)
