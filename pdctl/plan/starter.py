"""A first topology for a machine: short, commented, and known to give a plan."""

import json
import re
from collections.abc import Callable

import yaml

from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.connectors import SELECTABLE
from pdctl.plan.result import Instance, Plan
from pdctl.topology.dump import exact_size
from pdctl.topology.schema import RoleSpec, Topology
from pdctl.units import GIB, format_cpu_list

_OFFERED_DISK = 50 * GIB
# vLLM's parsers for tool calls and for reasoning, by a pattern of the model's name. The first match counts.
_PARSERS = {
    r"(?<![a-z])(base|embed(ding)?|rerank(er)?|guard)(?![a-z])": ("", ""),  # these don't chat
    r"deepseek-r1": ("", "deepseek_r1"),
    r"qwq": ("hermes", "deepseek_r1"),
    r"qwen3-coder": ("qwen3_coder", ""),
    r"qwen3\.[56]-": ("qwen3_coder", "qwen3"),
    r"qwen3-.*instruct|qwen2\.5.*instruct|hermes-(2-pro|2-theta|3)": ("hermes", ""),
    r"hermes": ("", ""),  # the others are named after a model whose format they don't have
    r"qwen3-": ("hermes", "qwen3"),
    r"llama-3\.[123].*instruct": ("llama3_json", ""),
    r"llama-4.*instruct": ("llama4_pythonic", ""),
    # vLLM's parser fails on the earlier ones, whose tokenizers have no mark for a call.
    r"(mistral|mixtral|ministral).*instruct-(v0\.3|2\d{3})|devstral": ("mistral", ""),
    r"gpt-oss": ("openai", "openai_gptoss"),
    r"glm-4\.[56]": ("glm45", "glm45"),
    r"glm-(4\.7|5)": ("glm47", "glm47"),
    r"gemma-4.*-it": ("gemma4", "gemma4"),
}


def write_starter(topology: Topology, preview: Callable[[Topology], tuple[Plan, Host]]) -> tuple[str, Plan]:
    """The file's text, and its plan. A machine too small to split gets one unified engine."""
    remark, topology = [], _with_parsers(topology)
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
    if not plan.is_pooling:
        offer = "speculation: true  # speeds up answers that copy from their prompt, as in editing code"
        lines.append(offer if topology.speculation else f"# {offer}")
    if topology.cache.disk or (plan.platform == "cpu" and not plan.is_pooling):
        size = exact_size(topology.cache.disk or _OFFERED_DISK)
        offer = f"cache: {{disk: {size}}}  # keeps prompts' KV in private files, so that it outlasts restarts"
        lines.append(offer if topology.cache.disk else f"# {offer}")
    for role in dict.fromkeys(instance.role for instance in plan.instances):
        mine = [instance for instance in plan.instances if instance.role == role]
        lines += ["", f"{role}:", *(f"  {line}" for line in _role(mine, plan, host))]
    lines += ["", "engine:"]
    if topology.engine.python:
        lines.append(f"  python: {_scalar(topology.engine.python)}")
    lines += ["  args:  # any vLLM flag; the comments show what pdctl chose", f"    # dtype: {plan.dtype}"]
    lines.append(f"    # max-model-len: {plan.max_model_len}")
    lines += [*(f"    {line}" for line in _first_flags(topology, plan)), ""]
    if plan.transfer.connector in SELECTABLE:
        lines.append(f"# transfer: {{connector: {plan.transfer.connector}}}")
    lines += ["proxy:", *(f"  {line}" for line in _proxy(topology, plan))]
    return "\n".join(lines) + "\n", plan


def _first_flags(topology: Topology, plan: Plan) -> list[str]:
    """What a team sets first: as given, or else as a comment to fill in."""
    examples: dict[str, tuple[object, str]] = {"served-model-name": ("NAME", "the `model` that clients send")}
    if not plan.is_pooling:
        examples |= {
            "enable-auto-tool-choice": (True, "tool calling, with the next line"),
            "tool-call-parser": ("NAME", "see vLLM's list for this model"),
            "reasoning-parser": ("NAME", "parts thinking from the answer; see vLLM's list"),
            "enable-lora": (True, "needed from the start, if `pdctl reload` is to add adapters"),
            "lora-modules": (["NAME=FOLDER"], "clients send NAME as the `model`"),
        }
    given = topology.engine.args
    return [
        f"{flag}: {_value(given[flag])}" if flag in given else f"# {flag}: {_value(example)}  # {hint}"
        for flag, (example, hint) in examples.items()
    ]


def suggest_parsers(model: str) -> tuple[str, str]:
    """For tool calls and for reasoning; empty where none is known."""
    name = model.rstrip("/").rpartition("/")[2].lower()
    return next((parsers for family, parsers in _PARSERS.items() if re.search(family, name)), ("", ""))


def _with_parsers(topology: Topology) -> Topology:
    """Those that the user has named stay."""
    tools, reasoning = suggest_parsers(topology.model)
    flags = {"enable-auto-tool-choice": bool(tools), "tool-call-parser": tools, "reasoning-parser": reasoning}
    args = {flag: value for flag, value in flags.items() if value} | topology.engine.args
    return topology.model_copy(update={"engine": topology.engine.model_copy(update={"args": args})})


def _proxy(topology: Topology, plan: Plan) -> list[str]:
    keys = topology.proxy.api_key_file
    return [
        f"# host: {plan.proxy.host}  # 0.0.0.0 serves other machines",
        f"# port: {plan.proxy.port}",
        (f"api_key_file: {_scalar(keys)}" if keys else "# api_key_file: keys.txt")
        + "  # `pdctl keys add NAME` makes a key",
        "# tls_cert_file: tls.crt",
        "# tls_key_file: tls.key",
        "# allowed_origins: [http://localhost:3000]  # pages that may call it from a browser",
    ]


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    is_word = isinstance(value, str) and value.isidentifier() and yaml.safe_load(value) == value
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)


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
