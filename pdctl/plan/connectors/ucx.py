"""NIXL's way from prefill to decode: which buffer, and which of UCX's transports."""

from dataclasses import dataclass

from pdctl.errors import BadInputError
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import DeviceTransports, Platform
from pdctl.plan.result import Site
from pdctl.topology.schema import TransferSpec

SHARED_MEMORY = frozenset({"sm", "shm", "mm", "posix", "sysv", "cma"})
# Names that the probe lists as they are, unlike aliases such as `sm` and `ib`.
_CONCRETE = ("_ipc", "_copy")


@dataclass(frozen=True)
class UcxRoute:
    buffer: str
    tls: str
    reason: str
    has_fallback: bool = False


def choose_route(
    spec: TransferSpec, platform: Platform, offered: frozenset[str] | None, site: Site, notes: Notes
) -> UcxRoute:
    """`offered` is what the engine's own UCX lists, or None if it could not be asked."""
    device = platform.transports
    if device and offered is None:
        has = "has" if device.usually_offered else "lacks"
        notes.assume(f"the engine's UCX was not probed, and is taken as one that {has} {device.direct}")
    if device is None:
        route = _host_route(offered, site, "")
    elif why_not := _why_not_device(spec, device, offered, site):
        route = _host_route(offered, site, f"a host buffer, since {why_not}, and ")
    else:
        route = _device_route(spec, device, offered, site)
    if spec.ucx_tls == "auto":
        return route
    _check_own_list(spec.ucx_tls, offered, site, notes)
    buffer = "a host buffer" if route.buffer == "cpu" else "a device buffer"
    return UcxRoute(
        route.buffer, spec.ucx_tls, f"{buffer}, and the topology's transports", route.has_fallback
    )


def _has(name: str, device: DeviceTransports, offered: frozenset[str] | None) -> bool:
    return device.usually_offered if offered is None else name in offered


def _why_not_device(
    spec: TransferSpec, device: DeviceTransports, offered: frozenset[str] | None, site: Site
) -> str | None:
    if spec.buffer == "device":
        if offered is not None and device.copy not in offered:
            raise BadInputError(
                f"`transfer.buffer: device` needs {device.copy}, and the engine's UCX offers only "
                f"{', '.join(sorted(offered))}",
                "Use `buffer: auto`, or a NIXL whose UCX was built for this device.",
            )
        return None
    if spec.buffer == "host":
        return "the topology or this vLLM release needs one"
    if site.host_buffer:
        return "the transfer between devices failed its canary"
    if not _has(device.copy, device, offered) or not (
        device.usually_offered or _has(device.direct, device, offered)
    ):
        return f"no working card-to-card path is known without {device.direct} in the engine's UCX"
    return None


def _host_route(offered: frozenset[str] | None, site: Site, buffer: str) -> UcxRoute:
    if not site.same_host:
        return UcxRoute("cpu", "all", f"{buffer}the best network that UCX finds")
    if offered is not None and not offered & SHARED_MEMORY:
        return UcxRoute("cpu", "self,tcp", f"{buffer}TCP, since the engine's UCX has no shared memory")
    # NIXL demands peer-failure handling, which posix and sysv lack: tcp has to stay in the list.
    return UcxRoute("cpu", "sm,self,tcp", f"{buffer}shared memory, which beats TCP on one host")


def _device_route(
    spec: TransferSpec, device: DeviceTransports, offered: frozenset[str] | None, site: Site
) -> UcxRoute:
    has_fallback = spec.buffer == "auto"
    if not site.same_host:
        return UcxRoute(device.buffer, device.network, "a device buffer, over the network", has_fallback)
    direct = _has(device.direct, device, offered)
    names = [*[device.direct] * direct, device.copy, _host_route(offered, site, "").tls]
    reason = f"a device buffer, and {device.direct if direct else 'copies through host memory'}"
    return UcxRoute(device.buffer, ",".join(names), reason, has_fallback)


def _check_own_list(tls: str, offered: frozenset[str] | None, site: Site, notes: Notes) -> None:
    if tls.startswith("^"):
        return
    names = {name.strip() for name in tls.split(",")}
    if offered is not None and (missing := sorted(n for n in names - offered if n.endswith(_CONCRETE))):
        raise BadInputError(
            f"ucx_tls names {missing[0]}, but the engine's UCX offers only {', '.join(sorted(offered))}",
            "Use `ucx_tls: auto`.",
        )
    if site.same_host and names <= {"tcp", "self"}:
        notes.warn(f"ucx_tls: {tls} sends KV over TCP; `auto` would use shared memory, which is faster")
