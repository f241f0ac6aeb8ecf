"""Takes out of a topology what belongs to one host, and says what went."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from pdctl.errors import BadInputError
from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.notes import Notes
from pdctl.topology.schema import EngineSpec, PlatformName, RoleSpec, Topology

DISK_DIR = "/disk-cache"  # inside the containers
_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "XDG_CACHE_HOME",
)
_IMAGE_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "HOME", "TMPDIR")
_NETWORK_VARIABLES = (
    *("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST", "HCCL_IF_IP"),
    *("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)


def cluster_platform(topology: Topology, notes: Notes) -> PlatformName:
    """Never this machine's: the manifests are for others."""
    if topology.platform != "auto":
        return topology.platform
    if any(role.devices for role in topology.roles.values()):
        raise BadInputError(
            "the topology names devices, but not their kind, and the cluster's can't be detected",
            "Set `platform` to xpu, cuda, rocm or ascend.",
        )
    notes.warn("`platform` is auto, so these manifests are for CPUs: set it to use accelerators")
    return "cpu"


def is_local(model: str) -> bool:
    return PurePosixPath(model).is_absolute()


def portable(topology: Topology, platform: PlatformName, notes: Notes) -> Topology:
    _warn_of_host_settings(topology, notes)
    unfit = _unfit_variables(topology)
    changes: dict[str, object] = {}
    sections: list[tuple[str, EngineSpec | RoleSpec]] = [("engine", topology.engine), *topology.roles.items()]
    for name, section in sections:
        for variable in filter(unfit.__contains__, section.env):
            notes.warn(f"{name}.env.{variable} is left out: {unfit[variable]}")
        env = {variable: value for variable, value in section.env.items() if variable not in unfit}
        _warn_of_paths(f"{name}.env", env, notes)
        _warn_of_paths(f"{name}.args", section.args, notes)
        changes[name] = section.model_copy(update={"env": env})

    transfer = topology.transfer
    transfer = transfer.model_copy(update={"tmpfs": transfer.tmpfs.model_copy(update={"path": None})})
    named = CONNECTORS.get(str(transfer.connector))
    if topology.kubernetes.layout == "split" and named and named.keeps_pools:
        notes.warn("a tmpfs can't span pods, so the split layout uses NIXL")
        transfer = transfer.model_copy(update={"connector": "auto"})
    if transfer.buffer == "auto" and platform in ("xpu", "cuda", "rocm"):
        transfer = transfer.model_copy(update={"buffer": _buffer(topology, platform)})
    changes["cache"] = topology.cache.model_copy(update={"path": topology.cache.disk and f"{DISK_DIR}/kv"})
    return topology.model_copy(update={**changes, "transfer": transfer, "platform": platform})


def _buffer(topology: Topology, platform: PlatformName) -> str:
    """`up` tries the device's buffer and falls back after its canary. A manifest has one try."""
    if topology.kubernetes.layout == "pod":
        # A container sees only its own cards, and from there UCX's way to another's may well be TCP.
        return "host"
    return "host" if platform == "xpu" and not topology.kubernetes.rdma else "device"


def _unfit_variables(topology: Topology) -> dict[str, str]:
    spec = topology.kubernetes
    unfit = {
        **dict.fromkeys(_CACHE_VARIABLES, "see kubernetes.model_cache"),
        **dict.fromkeys(_IMAGE_VARIABLES, "paths are the image's"),
        **dict.fromkeys(_NETWORK_VARIABLES, "a pod has its own network"),
    }
    if not spec.rdma:
        unfit["UCX_NET_DEVICES"] = "a pod has its own network"
    if not (spec.model_cache.claim or is_local(topology.model)):
        unfit["HF_HUB_OFFLINE"] = "the model cache starts empty"
    return unfit


def _warn_of_host_settings(topology: Topology, notes: Notes) -> None:
    def named(*keys: str) -> str:
        roles = topology.roles.items()
        return ", ".join(
            f"{role}.{key}" for role, spec in roles for key in keys if getattr(spec, key) is not None
        )

    if keys := named("socket", "numa"):
        notes.warn(f"{keys} can't carry over: the kubelet picks the CPUs; kubernetes.ROLE.cpus says how many")
    if keys := named("cpus", "devices"):
        notes.warn(f"{keys}: host ids can't carry over, so only their number is kept")
    usage = topology.kubernetes.usage
    if topology.proxy.api_key_file and not (usage.claim or usage.storage_class):
        notes.warn("the keys' usage ends with the proxy's pod; set kubernetes.usage.storage_class to keep it")
    lost = {
        "engine.python": topology.engine.python and "the image has the engine",
        "transfer.tmpfs.path": topology.transfer.tmpfs.path and "a pod has its own /dev/shm",
        "cache.path": topology.cache.path and "the disk cache gets a volume; see kubernetes.disk_cache",
        "proxy.host": topology.proxy.host not in ("127.0.0.1", "0.0.0.0") and "the Service has the address",
        "oversubscribe": topology.oversubscribe and "each container asks for whole CPUs and devices",
        "supervisor.max_restarts": "max_restarts" in topology.supervisor.model_fields_set
        and "the kubelet restarts engines",
    }
    for key, reason in lost.items():
        if reason:
            notes.warn(f"{key} does not carry over: {reason}")


def _warn_of_paths(section: str, settings: Mapping[str, object], notes: Notes) -> None:
    for key, value in settings.items():
        if isinstance(value, str) and value.startswith(("/", "./", "../", "~/")):
            notes.warn(f"{section}.{key} looks like a path, which must then exist in the engine's image")
