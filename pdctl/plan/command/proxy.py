"""The proxy's settings, and the flags that give them to `pdctl proxy`."""

import json

from pdctl.plan.command.result import DeploymentConfig
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.result import DiskCache
from pdctl.topology.schema import ProxySpec, Role

_VLLM_CPU_SEQUENCES = 128  # its default, for each rank. On devices that is 256 or more.


def proxy_settings(config: DeploymentConfig) -> ProxySpec:
    """Unless `max_active` is set, no more than an engine runs at once.

    The rest would wait inside it in order of arrival, and outwait their leases.
    """
    topology = config.sized.candidate.inputs.topology
    spec = topology.proxy
    role: Role = "decode" if "decode" in topology.roles else "unified"
    if role not in topology.roles:
        return spec
    settings = topology.settings(role)
    sequences = settings.get("max-num-seqs")
    if not sequences and role == "unified" and config.platform == "cpu":
        sequences = _VLLM_CPU_SEQUENCES * config.roles[role].shape.tensor_parallel
        sequences *= 2 if settings.get("performance-mode") == "throughput" else 1
    if not sequences or "max_active" in spec.model_fields_set:
        return spec
    at_once = sequences * (topology.roles[role].data_parallel or 1)
    return spec.model_copy(update={"max_active": min(spec.max_active, at_once)})


def disk_settings(cache: DiskCache | None) -> dict[str, object]:
    return {"disk_cache": cache.path, "disk_cache_size": cache.limit_bytes} if cache else {}


def proxy_flags(
    settings: ProxySpec, connector: str, drain_timeout: float, cache: DiskCache | None = None
) -> list[str]:
    """For `pdctl proxy`. Every setting is spelled out, since that command has defaults of its own."""
    values = settings.model_dump(exclude_none=True, exclude={"fallback"})
    values |= {"connector": CONNECTORS[connector].proxy_protocol, "drain_timeout": drain_timeout}
    values |= disk_settings(cache)
    if settings.clients:  # Kubernetes would expand `$(NAME)` in a name
        values["clients"] = json.dumps(settings.clients, separators=(",", ":")).replace("$", r"\u0024")
    flags = [
        f"--{name.replace('_', '-')}={item}"
        for name, value in values.items()
        for item in (value if isinstance(value, tuple) else [value])
    ]
    return flags if settings.fallback else [*flags, "--no-fallback"]
