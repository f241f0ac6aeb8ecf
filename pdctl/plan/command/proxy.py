"""The proxy's settings, and the flags that give them to `pdctl proxy`."""

from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.result import DiskCache
from pdctl.topology.schema import ProxySpec, Topology


def proxy_settings(topology: Topology) -> ProxySpec:
    """Unless `max_active` is set, no more than decode runs at once: the rest would outwait their leases."""
    spec = topology.proxy
    sequences = "decode" in topology.roles and topology.settings("decode").get("max-num-seqs")
    if not sequences or "max_active" in spec.model_fields_set:
        return spec
    at_once = sequences * (topology.roles["decode"].data_parallel or 1)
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
    flags = [
        f"--{name.replace('_', '-')}={item}"
        for name, value in values.items()
        for item in (value if isinstance(value, tuple) else [value])
    ]
    return flags if settings.fallback else [*flags, "--no-fallback"]
