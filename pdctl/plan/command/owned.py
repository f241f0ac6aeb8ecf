"""Flags and variables that the plan decides. A topology may repeat them, but not contradict them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pdctl.errors import BadInputError
from pdctl.masking import mask_text
from pdctl.plan.platforms import PLATFORMS
from pdctl.plan.result import LOOPBACK
from pdctl.topology.limits import OWN_ENGINES
from pdctl.topology.script_settings import vllm_number
from pdctl.units import GIB

_PLACE = "Use a role's `socket`, `numa`, `cpus` or `devices` in its place."
_KV_SIZE = "Give the size once, as a role's `kv_cache`, such as 8GiB."
_API_KEY = "Use `proxy.api_key_file`: the engines listen on loopback only."
_TLS = "Use `proxy.tls_cert_file` and `proxy.tls_key_file`: clients talk to the proxy."
_REMOVE = "Remove it: pdctl talks HTTP to each engine, and reads its metrics."

OWNED_FLAGS = {
    "model": "Use the top-level `model`.",
    "device": "Use the top-level `platform`.",
    "config": "Put that file's flags under `engine.args`.",
    "host": "Use `proxy.host`: clients talk to the proxy.",
    "port": "Remove it: each engine gets its own, and clients use `proxy.port`.",
    "api-key": _API_KEY,
    "distributed-executor-backend": "Remove it: only `mp` keeps the workers on their planned cores. "
    f"For Ray or several hosts, {OWN_ENGINES}.",
    "tensor-parallel-size": "Give it once, as a role's `tensor_parallel`.",
    **dict.fromkeys(("ssl-keyfile", "ssl-certfile"), _TLS),
    **dict.fromkeys(("uds", "grpc", "headless", "disable-log-stats"), _REMOVE),
    **dict.fromkeys(("kv-cache-memory-bytes", "num-gpu-blocks-override"), _KV_SIZE),
    **dict.fromkeys(("device-ids", "numa-bind", "numa-bind-nodes", "numa-bind-cpus"), _PLACE),
}
OWNED_VARIABLES = {
    "VLLM_API_KEY": _API_KEY,
    "VLLM_CPU_KVCACHE_SPACE": _KV_SIZE,
    "UCX_TLS": "Give it once, as `transfer.ucx_tls`.",
    **dict.fromkeys(("VLLM_PORT", "VLLM_NIXL_SIDE_CHANNEL_PORT"), "Remove it: each engine gets its own."),
    "VLLM_CPU_OMP_THREADS_BIND": "Name those CPUs as the role's `cpus`, and pdctl gives each rank its part.",
    **dict.fromkeys(("CPU_VISIBLE_MEMORY_NODES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES"), _PLACE),
    **dict.fromkeys(("ROCR_VISIBLE_DEVICES", "ZE_ENABLE_PCI_ID_DEVICE_ORDER", "CUDA_DEVICE_ORDER"), _PLACE),
    **{platform.mask_variable: _PLACE for platform in PLATFORMS.values() if platform.mask_variable},
}
_SYNONYMS = {
    "localhost": LOOPBACK,
    "npu": "ascend",
    "half": "float16",
    "float": "float32",
    "-1": "",  # as a mask, it hides every device
}


@dataclass(frozen=True)
class Claim:
    """What a topology says of one such setting. It is checked once the plan has a value of its own."""

    where: str  # such as prefill.args
    name: str
    value: Any
    fix: str

    def agrees_with(self, planned: Mapping[str, Any]) -> bool:
        """`planned` has an engine's flags and variables."""
        if self.name == "distributed-executor-backend":
            return (self.value, planned.get("tensor-parallel-size")) == ("uni", 1)
        if self.name == "VLLM_CPU_KVCACHE_SPACE":
            return (vllm_number(self.value) or 0) * GIB == planned.get("kv-cache-memory-bytes")
        if (self.name, self.value) == ("VLLM_CPU_OMP_THREADS_BIND", "auto"):
            return True
        return bool(canonical(self.value) == canonical(planned.get(self.name)))


Conflict = tuple[Claim, Any]  # with the plan's own value, if it has one


def canonical(value: Any) -> Any:
    """Equal for values that vLLM reads alike, such as 4K and 4096."""
    if isinstance(value, list | tuple):
        return canonical(value[0]) if len(value) == 1 else [*map(canonical, value)]
    if isinstance(value, Mapping | bool):
        return value
    text = "" if value is None else str(value)
    return _SYNONYMS.get(text, text) if (number := vllm_number(text)) is None else number


def conflicts(claims: Iterable[Claim], planned: Mapping[str, Any]) -> list[Conflict]:
    return [(claim, planned.get(claim.name)) for claim in claims if not claim.agrees_with(planned)]


def refuse_conflicts(found: Iterable[Conflict]) -> None:
    """Names them all at once, since a launch script tends to have several."""
    problems: dict[tuple[str, str], str] = {}
    fixes = {}
    for claim, ours in found:
        plan = "the plan" if ours is None else f"the plan's {ours!r}"
        problem = f"{claim.where} has `{claim.name}`, which would defeat {plan}"
        problems.setdefault((claim.where, claim.name), mask_text(problem))
        fixes[claim.name] = claim.fix
    if problems:
        named = [f"`{name}`: {fix}" if len(fixes) > 1 else fix for name, fix in fixes.items()]
        raise BadInputError("; ".join(problems.values()), " ".join(named))
