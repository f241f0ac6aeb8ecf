"""A topology's raw KV connector configs, taken apart.

The transfer connector takes KV from prefill to decode. Any others are caches: they keep KV for one role's
later use, and run beside it in a MultiConnector.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pdctl.engine.flag_values import merged, vllm_number
from pdctl.engine.setting_table import LEGACY_KV_KEYS
from pdctl.engine.settings import EngineSettings
from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role, Topology
from pdctl.units import GIB

Config = Mapping[str, Any]

FLAG, NAME, EXTRA = "kv-transfer-config", "kv_connector", "kv_connector_extra_config"
OFFLOAD_SIZE, OFFLOAD_BACKEND = "kv-offloading-size", "kv-offloading-backend"
CONNECTOR_FLAGS = (FLAG, OFFLOAD_SIZE, OFFLOAD_BACKEND)
KV_ROLES: dict[Role, str] = {"prefill": "kv_producer", "decode": "kv_consumer"}
_MULTI, MODULE, _POLICY = "MultiConnector", "kv_connector_module_path", "kv_load_failure_policy"
# By vLLM's name, the `transfer.connector` that plans each.
_TRANSFER_CONNECTORS = {
    **dict.fromkeys(("NixlConnector", "NixlPullConnector", "NixlPushConnector"), "nixl"),
    **dict.fromkeys(("MooncakeConnectorV1", "MooncakeHybridConnector"), "mooncake"),
}
# Prefill returns no handle with these: their own proxies tell each engine about the other.
_OTHER_PROTOCOLS = (
    *("MooncakeConnector", "MooncakeLayerwiseConnector", "SfaRemoteD2HConnector", "P2pNcclConnector"),
    *("PyNcclConnector", "SimpleConnector"),
)
CACHES = (
    *("LMCacheConnectorV1", "LMCacheConnectorV1Dynamic", "LMCacheMPConnector", "LMCacheAscendConnector"),
    *("OffloadingConnector", "SimpleCPUOffloadConnector", "RecomputeCPUOffloadConnector"),
    *("MooncakeStoreConnector", "MooncakeConnectorStoreV1", "AscendStoreConnector", "UMBPStoreConnector"),
    *("FlexKVConnectorV1", "HF3FSKVConnector", "HiSparseConnector", "UCMConnector", "DynamoConnector"),
)
_IDLE_KEYS = ("kv_rank", "kv_parallel_size")  # a release that takes them does nothing with them
# Each of these stores names a local socket after `lookup_rpc_port`.
_STORES = ("MooncakeStoreConnector", "MooncakeConnectorStoreV1", "AscendStoreConnector")


@dataclass(frozen=True)
class Stack:
    """One role's connectors, in the order in which vLLM asks them."""

    before: tuple[Config, ...] = ()
    transfer_connector: Config = field(default_factory=dict)  # empty where the topology leaves it to pdctl
    after: tuple[Config, ...] = ()
    wrapper: Config = field(default_factory=dict)  # the topology's MultiConnector, without its members
    is_unique: bool = False  # no other engine has the same `lookup_rpc_port`

    @property
    def caches(self) -> tuple[Config, ...]:
        return (*self.before, *self.after)

    @property
    def host_bytes(self) -> int:
        """The host memory that one engine's caches take, where their configs say."""
        return sum(vllm_number(cache.get(EXTRA, {}).get("cpu_bytes_to_use")) or 0 for cache in self.caches)

    def around(self, transfer: Config | None, role: Role, port: int) -> Config | None:
        """The --kv-transfer-config of the engine on `port`, given its planned transfer connector."""
        before, after = ([self._own(each, port) for each in side] for side in (self.before, self.after))
        members = [*before, *filter(None, [transfer]), *after]
        if len(members) <= 1 and not self.wrapper:
            return next(iter(members), None)
        # The scheduler reads this from the outermost config only.
        policy = {_POLICY: transfer[_POLICY]} if transfer and _POLICY in transfer else {}
        outer = merged({NAME: _MULTI, **policy, **self.wrapper}, {EXTRA: {"connectors": members}})
        return {**outer, "kv_role": kv_role(outer, role)}

    def _own(self, cache: Config, port: int) -> Config:
        cache = {**cache, "kv_role": cache["kv_role"] if has_valid_role(cache) else "kv_both"}
        if cache[NAME] not in _STORES or self.is_unique:
            return cache
        return merged(cache, {EXTRA: {"lookup_rpc_port": str(port)}})


@dataclass(frozen=True)
class RawConnectors:
    stacks: Mapping[Role, Stack]
    left_out: tuple[str, ...] = ()  # transfer connectors, which a unified role has no use for

    @property
    def transfer_connectors(self) -> dict[Role, Config]:
        return {role: stack.transfer_connector for role, stack in self.stacks.items()}

    @property
    def shared(self) -> Config:
        """What the roles' transfer connectors have in common. Empty if the topology has no raw one."""
        first, last = (list(self.transfer_connectors.values())[index] for index in (0, -1))
        # A buffer is planned for both roles, whichever of them names it.
        buffers = {key: value for key, value in {**first, **last}.items() if key == "kv_buffer_device"}
        return {**_common(first, last), **buffers}

    @property
    def has_caches(self) -> bool:
        return any(stack.caches or stack.wrapper for stack in self.stacks.values())

    def stack(self, role: Role, replicas: int) -> Stack:
        lookups = [_lookups(stack) for stack in self.stacks.values()]
        return replace(
            self.stacks[role], is_unique=replicas == 1 and lookups.count(_lookups(self.stacks[role])) == 1
        )

    @property
    def lease_seconds(self) -> int | None:
        """How long prefill really holds its blocks, where a raw config says."""
        seconds = self.transfer_connectors.get("prefill", {}).get(EXTRA, {}).get("kv_lease_duration")
        return seconds if isinstance(seconds, int) and seconds > 0 else None

    def configs(self) -> Iterator[Config]:
        for stack in self.stacks.values():
            yield from filter(None, (stack.wrapper, stack.transfer_connector, *stack.caches))


def planned_by(config: Config) -> str | None:
    """The named connector that is a raw config's own kind, if there is one."""
    is_ascends = config[NAME] == "MooncakeConnector" and str(config.get(MODULE)).startswith("vllm_ascend.")
    return "mooncake" if is_ascends else _TRANSFER_CONNECTORS.get(config[NAME])


def needs_own_proxy(config: Config) -> bool:
    return config[NAME] in _OTHER_PROTOCOLS and MODULE not in config


def is_known(config: Config) -> bool:
    """Whether pdctl knows the name, from vLLM or from one of its plugins."""
    return config[NAME] in (*_TRANSFER_CONNECTORS, *_OTHER_PROTOCOLS, *CACHES)


def named_connectors(topology: Topology, settings: EngineSettings) -> list[Config]:
    """Those that a role's flags or `transfer.connector` name, with any wrapper."""
    configs: list[Config] = []
    for given in (topology.transfer.connector, settings.get(FLAG)):
        with suppress(BadInputError):  # read_connectors refuses it, and says where it stands
            wrapper, members = _unwrap(given, FLAG)
            configs += filter(None, (wrapper, *members))
    return configs


def has_valid_role(config: Config) -> bool:
    return config.get("kv_role") in ("kv_both", *KV_ROLES.values())


def kv_role(config: Config, role: Role) -> str:
    return "kv_both" if config.get("kv_role") == "kv_both" else KV_ROLES.get(role, "kv_both")


def read_connectors(
    topology: Topology, given: Mapping[Role, EngineSettings], version: str, notes: Notes
) -> RawConnectors:
    """The connectors in each role's flags add to those of `transfer.connector`."""
    named = topology.transfer.connector
    common = _unwrap(named if isinstance(named, dict) else None, "transfer.connector")
    wrappers, members = {}, {}
    for role, settings in given.items():
        wrapper, own = _unwrap(settings.get(FLAG), f"{settings.sources.get(FLAG)}.{FLAG}")
        wrappers[role] = wrapper or common[0]
        members[role] = _joined(common[1], [*own, *_offloading(settings)])
    dead = _dead_keys(
        [*wrappers.values(), *(each for own in members.values() for each in own)], version, notes
    )
    wrappers = {role: _without(wrapper, dead) for role, wrapper in wrappers.items()}
    members = {role: [_without(each, dead) for each in own] for role, own in members.items()}
    if "unified" in members:
        caches = tuple(each for each in members["unified"] if not (planned_by(each) or needs_own_proxy(each)))
        left_out = tuple(each[NAME] for each in members["unified"] if each not in caches)
        return RawConnectors(
            {"unified": Stack(caches, wrapper=wrappers["unified"] if caches else {})}, left_out
        )
    name = _transfer_connector_name(topology, members, [each[NAME] for each in common[1]])
    found = {role: next((each for each in own if each[NAME] == name), None) for role, own in members.items()}
    stacks = {}
    for role, own in members.items():
        transfer = found[role] or next(filter(None, found.values()), {})
        at = own.index(transfer) if found[role] else 0
        rest = tuple(own[at + bool(found[role]) :])
        stacks[role] = Stack(tuple(own[:at]), transfer, rest, wrappers[role])
    return RawConnectors(stacks)


def _dead_keys(configs: list[Config], version: str, notes: Notes) -> tuple[str, ...]:
    given = {key for config in configs for key in config}
    keys = _IDLE_KEYS if supports(version, Feature.LEGACY_KV_KEYS) else LEGACY_KV_KEYS
    if dead := [key for key in keys if key in given]:
        notes.warn(f"left {' and '.join(dead)} out of the connector's config: vLLM ignores or rejects them")
    if "engine_id" in given:
        notes.warn("left engine_id out of the connector's config: each start of an engine needs a new one")
    return (*keys, "engine_id")


def _without(config: Config, keys: tuple[str, ...]) -> Config:
    return {key: value for key, value in config.items() if key not in keys}


def _transfer_connector_name(
    topology: Topology, members: Mapping[Role, list[Config]], common: list[str]
) -> str | None:
    named = topology.transfer.connector
    known = {each[NAME]: kind for own in members.values() for each in own if (kind := planned_by(each))}
    by_role = ([each[NAME] for each in own if planned_by(each)] for own in members.values())
    if len(names := max([*known], *by_role, key=len)) > 1:
        raise BadInputError(
            f"{' and '.join(names)} would each carry KV from prefill to decode, and a pair takes one",
            "Name one of them, once, under `transfer.connector`.",
        )
    if isinstance(named, str) and named != "auto":
        if known and named not in known.values():
            raise BadInputError(
                f"`transfer.connector` is {named}, but `{FLAG}` has {next(iter(known))}",
                "Remove `transfer.connector`.",
            )
        return next(iter(known), None)
    # Of those that pdctl does not know, only one that both roles have can carry their KV.
    prefill, decode = ([each[NAME] for each in own] for own in members.values())
    unknown = (name for name in (*common, *prefill) if name in decode and name not in CACHES)
    return next(iter(known), None) or next(unknown, None)


def _unwrap(config: Any, where: str) -> tuple[Config, list[Config]]:
    """The wrapper, if it is one, and the connectors."""
    if config is None:
        return {}, []
    if not isinstance(config, Mapping) or not isinstance(config.get(NAME), str):
        raise BadInputError(
            f"{where} has a config with no `kv_connector`",
            "Write each as {kv_connector: NixlConnector}, or leave it out and use `transfer.connector`.",
        )
    if not isinstance(extra := config.get(EXTRA, {}), Mapping):
        raise BadInputError(f"{where}: {EXTRA} must be a mapping", "Write it as {key: value}.")
    inner = extra.get("connectors")
    is_wrapper = isinstance(inner, list) and inner and all(isinstance(each, Mapping) for each in inner)
    if config[NAME] != _MULTI and not (is_wrapper and all(NAME in each for each in inner or ())):
        return {}, [config]
    if not is_wrapper:
        raise BadInputError(f"{where}: {_MULTI} has no list of configs", f"Write one as {EXTRA}.connectors.")
    wrapper = {**config, EXTRA: {key: value for key, value in extra.items() if key != "connectors"}}
    return wrapper, [member for each in inner or () for member in _unwrap(each, where)[1]]


def _joined(common: list[Config], own: list[Config]) -> list[Config]:
    """A role's own order holds, and its keys go over those of the same connector in `common`."""
    by_name, own_names = {each[NAME]: each for each in common}, {each[NAME] for each in own}
    rest = [each for each in common if each[NAME] not in own_names]
    return [*rest, *(merged(by_name.get(each[NAME], {}), each) for each in own)]


def _offloading(flags: EngineSettings) -> list[Config]:
    """What vLLM makes of these two flags. Passed on, they would replace the transfer connector."""
    size, backend = flags.get(OFFLOAD_SIZE), flags.get(OFFLOAD_BACKEND) or "native"
    if size is None or size is False:
        return []
    try:
        size_bytes = int(float(size) * GIB)
    except (TypeError, ValueError, OverflowError):
        size_bytes = 0
    if size_bytes <= 0 or backend not in ("native", "lmcache"):
        raise BadInputError(
            f"`{OFFLOAD_SIZE}` is a number of GiB, and `{OFFLOAD_BACKEND}` is native or lmcache",
            f"Write `{OFFLOAD_SIZE}: 8`, say.",
        )
    if backend == "lmcache":
        return [{NAME: "LMCacheMPConnector"}]
    return [{NAME: "OffloadingConnector", EXTRA: {"cpu_bytes_to_use": size_bytes}}]


def _lookups(stack: Stack) -> list[str]:
    extras = (cache.get(EXTRA, {}) for cache in stack.caches if cache[NAME] in _STORES)
    return [str(extra.get("lookup_rpc_port", extra.get("mooncake_rpc_port", 0))) for extra in extras]


def _common(first: Config, second: Config) -> dict[str, Any]:
    common = {}
    for key, value in first.items():
        if isinstance(value, Mapping) and isinstance(second.get(key), Mapping):
            common[key] = _common(value, second[key])
        elif key in second and second[key] == value:
            common[key] = value
    return common
