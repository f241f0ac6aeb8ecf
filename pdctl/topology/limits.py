"""What pdctl does not do, for keys that ask for it. Such a key is no misspelling."""

from collections.abc import Collection
from typing import NamedTuple

from pdctl.engine import setting_table
from pdctl.topology.spelling import fold


class Limit(NamedTuple):
    fact: str
    way: str  # the nearest thing that works


def own_engines(roles: Collection[str] = ("prefill", "decode"), platform: str = "auto") -> str:
    flags = [f"--{role} URL" for role in roles]
    flags += ["--connector mooncake"] * (platform == "ascend" and len(roles) > 1)
    return f"start the engines yourself, and put `pdctl proxy {' '.join(flags)}` in front"


OWN_ENGINES = own_engines()

ONE_HOST = Limit(
    setting_table.ONE_HOST,
    "Remove it to run all engines here. For several hosts, run `pdctl plan --shell --role ROLE "
    "--address IP` on each, with `pdctl proxy` in front; "
    "or use `pdctl export kubernetes` with `kubernetes.layout: split`.",
)
_ONE_PLATFORM = Limit(
    "all roles share one platform and one vLLM",
    "Set `platform` once, at the top level, and `python` under `engine`. "
    f"To try a mixed pair, {OWN_ENGINES}.",
)
_NO_PIPELINE = Limit(
    "pdctl has no pipeline parallelism",
    f"Use `tensor_parallel` to spread a model over devices. Or {OWN_ENGINES}.",
)
_NODES = Limit(ONE_HOST.fact, f"For a NUMA node, write `numa`. Otherwise: {ONE_HOST.way}")
_CONTEXT = Limit(
    "pdctl has no context parallelism for prefill",
    "Use `tensor_parallel`. For decode's kind, write `decode-context-parallel-size` under `engine.args`.",
)
_EXPERTS = Limit(
    "experts are shared out among an engine's `data_parallel` and `tensor_parallel` ranks",
    "Write `enable-expert-parallel: true` under `args`.",
)
_NO_ENCODERS = Limit(
    "pdctl has no role for encoders", "Remove it: prefill runs the encoder for images and sound."
)
_ENGINE_PORTS = Limit(
    "pdctl gives each engine a port of its own",
    "Give each role's first as its `port`, such as `decode.port`. Clients use `proxy.port`.",
)
_ROLE_CONNECTOR = Limit(
    "a role's own connector is a vLLM flag",
    "Write it as `kv-transfer-config` under this role's `args`. `transfer.connector` is for all roles.",
)

_ANYWHERE = {
    **dict.fromkeys(("hosts", "machines", "nnodes", "numnodes", "nodecount", "multinode", "ssh"), ONE_HOST),
    **dict.fromkeys(("pp", "ppsize", "pipelineparallel", "pipelineparallelsize"), _NO_PIPELINE),
    **dict.fromkeys(("ep", "epsize", "expertparallel", "expertparallelsize"), _EXPERTS),
    **dict.fromkeys(("cp", "pcp", "dcp", "contextparallel", "contextparallelsize"), _CONTEXT),
    "ray": ONE_HOST,
}
_AT_THE_TOP = {**_ANYWHERE, "nodes": ONE_HOST, **dict.fromkeys(("encode", "encoder"), _NO_ENCODERS)}
_IN_ENGINES = {
    **_ANYWHERE,
    **dict.fromkeys(("host", "hostname", "machine", "address", "addresses", "ip", "ips"), ONE_HOST),
    **dict.fromkeys(("url", "urls", "endpoint", "endpoints"), ONE_HOST),
    **dict.fromkeys(("port", "ports"), _ENGINE_PORTS),
}
_IN_ROLES = {
    **_IN_ENGINES,
    **dict.fromkeys(("platform", "python", "engine", "backend", "hardware"), _ONE_PLATFORM),
    **dict.fromkeys(("node", "nodes"), _NODES),
    **dict.fromkeys(("connector", "connectors", "transfer", "kvtransferconfig"), _ROLE_CONNECTOR),
}
_BY_SECTION: dict[tuple[str | int, ...], dict[str, Limit]] = {
    (): _AT_THE_TOP,
    ("engine",): _IN_ENGINES,
    **{(role,): _IN_ROLES for role in ("prefill", "decode", "unified")},
}


def limit_behind(key: str, value: object, section: tuple[str | int, ...]) -> Limit | None:
    if fold(key) == "device" and isinstance(value, str) and value.isalpha():  # such as xpu, and not 0
        key = "platform"
    return _BY_SECTION.get(section, {}).get(fold(key))
