"""What a topology's raw connector configs ask of this engine, platform and model."""

from dataclasses import replace

from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.command.raw_connectors import (
    CACHES,
    EXTRA,
    FLAG,
    KV_ROLES,
    NAME,
    OFFLOAD_SIZE,
    Config,
    RawConnectors,
    has_valid_role,
    needs_own_proxy,
    planned_by,
)
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.notes import Notes
from pdctl.topology.spelling import nearest, shown

_IDLE_KEYS = ("kv_rank", "kv_parallel_size")
_LEGACY_KEYS = (*_IDLE_KEYS, "kv_ip", "kv_buffer_size")
_KNOWN_KEYS = (
    *(NAME, EXTRA, "kv_role", "kv_port", "kv_buffer_device", "kv_connector_module_path"),
    *("kv_load_failure_policy", "enable_permute_local_kv", *_LEGACY_KEYS),
)
_NO_HYBRID = "disable-hybrid-kv-cache-manager"
# Whether each cache works with vLLM's hybrid KV cache manager, where its source is vLLM's own.
_TAKES_HYBRID = {
    **dict.fromkeys(("LMCacheConnectorV1", "FlexKVConnectorV1", "HF3FSKVConnector"), False),
    **dict.fromkeys(("OffloadingConnector", "SimpleCPUOffloadConnector", "MooncakeStoreConnector"), True),
    **dict.fromkeys(("HiSparseConnector", "UMBPStoreConnector"), True),
}
_USE_AUTO = f"Remove it from `transfer.connector` or `{FLAG}`, and pdctl chooses a connector."


def check_raw_connectors(inputs: PlanInputs, notes: Notes) -> PlanInputs:
    """The same inputs, without the keys that can't be passed on, and with the flags that caches need."""
    raw = _without_dead_keys(inputs, notes)
    _warn_of_stray_keys(raw, notes)
    for name in raw.left_out:
        notes.warn(f"{name} is left out, since a unified engine has no other role to send KV to")
    for role, stack in raw.stacks.items():
        for cache in stack.caches:
            _check_cache(inputs, cache, notes)
        if stack.caches:
            names = " and ".join(cache[NAME] for cache in stack.caches)
            notes.choose(f"{role}'s own connector", names, "set in the topology")
    inputs = replace(inputs, user=replace(inputs.user, connectors=raw))
    if inputs.topology.unified is None:
        _check_pair(inputs, raw, notes)
        inputs = _with_own_lease(inputs, notes)
    return _with_one_cache_manager(inputs, notes)


def warn_of_unused_keys(inputs: PlanInputs, connector: KvConnector, notes: Notes) -> None:
    spec, raw = inputs.topology.transfer, inputs.user.connectors
    unused = {
        "connector": not connector.transfers_kv
        and isinstance(spec.connector, str)
        and spec.connector != "auto",
        "tmpfs.path": spec.tmpfs.path and not connector.keeps_pools,
        "tmpfs.staging": spec.tmpfs.staging and not connector.keeps_pools,
        "ucx_tls": spec.ucx_tls != "auto" and not (connector.transfer.ucx_tls or raw.has_caches),
        "lease_seconds": "lease_seconds" in spec.model_fields_set and not connector.has_leases,
    }
    cause = f"with the {connector.name} connector" if connector.transfers_kv else "on a unified engine"
    for key in filter(unused.get, unused):
        notes.warn(f"transfer.{key} has no effect {cause}")


def warn_of_unused_buffer(inputs: PlanInputs, connector: KvConnector, notes: Notes) -> None:
    wanted = inputs.topology.transfer.buffer
    through_host = inputs.on_cpu or connector.has_host_buffer or connector.keeps_pools
    if wanted != "auto" and (not connector.transfers_kv or through_host != (wanted == "host")):
        notes.warn(f"`transfer.buffer: {wanted}` has no effect with this platform and connector")


def _without_dead_keys(inputs: PlanInputs, notes: Notes) -> RawConnectors:
    raw = inputs.user.connectors
    given = {key for config in raw.configs() for key in config}
    keys = _IDLE_KEYS if supports(inputs.engine.version, Feature.LEGACY_KV_KEYS) else _LEGACY_KEYS
    if dead := [key for key in keys if key in given]:
        notes.warn(f"left {' and '.join(dead)} out of the connector's config: vLLM ignores or rejects them")
    if "engine_id" in given:
        notes.warn("left engine_id out of the connector's config: each start of an engine needs a new one")
    return raw.without((*keys, "engine_id"))


def _warn_of_stray_keys(raw: RawConnectors, notes: Notes) -> None:
    for config in raw.configs():
        if config.get("kv_role") and not has_valid_role(config):
            notes.warn(f"vLLM has no `kv_role` {shown(config['kv_role'])}, so pdctl fills it in: remove it")
        for key in sorted(config.keys() - _KNOWN_KEYS):
            meant = nearest(key, _KNOWN_KEYS, 0.8)
            fix = f"write `{meant}`" if meant else f"a connector's own keys go under {EXTRA}"
            notes.warn(f"vLLM may stop at {shown(key)} in {config[NAME]}'s config: {fix}")
    for stack in raw.stacks.values():
        if "kv_buffer_device" in stack.wrapper and "kv_buffer_device" not in stack.carrier:
            notes.warn(
                f"`kv_buffer_device` on {stack.wrapper[NAME]} does not reach the connectors in it: "
                "use `transfer.buffer`"
            )


def _check_cache(inputs: PlanInputs, cache: Config, notes: Notes) -> None:
    name, packages = cache[NAME], inputs.engine.packages
    needs_device = cache.get(EXTRA, {}).get("spec_name") in (
        None,
        "CPUOffloadingSpec",
        "TieringOffloadingSpec",
    )
    if inputs.on_cpu and name == "OffloadingConnector" and needs_device:
        raise BadInputError(
            "vLLM offloads KV from accelerators only, and a CPU engine's cache is in host memory already",
            "Remove OffloadingConnector or `kv-offloading-size`. A role's `kv_cache` sets the cache's size.",
        )
    if name.startswith("LMCache") and packages and not any(each.startswith("lmcache") for each in packages):
        notes.warn(f"the engine's environment has no lmcache package, which {name} needs")


def _check_pair(inputs: PlanInputs, raw: RawConnectors, notes: Notes) -> None:
    for config in raw.configs():
        if needs_own_proxy(config):
            raise BadInputError(
                f"{config[NAME]} needs a proxy of its own: pdctl's passes on a handle that prefill returns",
                _USE_AUTO,
            )
    if raw.has_caches and inputs.topology.transfer.connector == "tmpfs":
        raise BadInputError(
            "the tmpfs connector can't run beside another connector",
            f"Use `connector: auto`, which takes NIXL, or remove the role's `{FLAG}` or `{OFFLOAD_SIZE}`.",
        )
    buffers = {str(each["kv_buffer_device"]) for each in raw.carriers.values() if "kv_buffer_device" in each}
    if len(buffers) > 1 and planned_by(raw.shared):
        raise BadInputError(
            "the roles' connectors differ in `kv_buffer_device`", "Remove both, and use `transfer.buffer`."
        )
    if [raw.carriers[role].get("kv_role") for role in KV_ROLES] == ["kv_consumer", "kv_producer"]:
        raise BadInputError(
            "prefill's `kv_role` is kv_consumer, and decode's is kv_producer", "Swap them, or leave them out."
        )
    for role, stack in raw.stacks.items():
        for cache in stack.caches:
            if cache[NAME] not in CACHES and cache.get("kv_role") == KV_ROLES[role]:
                notes.warn(
                    f"{role}'s {cache[NAME]} is taken for a cache, and another connector carries the KV: "
                    "to have it carry the KV, name it alone under `transfer.connector`"
                )
    if raw.shared:
        return
    prefill, decode = ({c[NAME]: c.get("kv_role") for c in raw.stacks[role].caches} for role in KV_ROLES)
    for name in prefill.keys() & decode.keys():
        if name.startswith("LMCache") and (prefill[name], decode[name]) == tuple(KV_ROLES.values()):
            raise BadInputError(
                f"{name} hands KV from a producer to a consumer only behind LMCache's own proxy",
                "To keep it as a cache, give it `kv_role: kv_both` and turn the hand-over off in its config "
                "file: pdctl then adds a connector that carries the KV.",
            )
    if isinstance(inputs.topology.transfer.connector, dict):
        notes.warn("transfer.connector has only caches, so pdctl adds a connector that carries the KV")


def _with_own_lease(inputs: PlanInputs, notes: Notes) -> PlanInputs:
    """The supervisor must know how long prefill really holds its blocks."""
    spec = inputs.topology.transfer
    seconds = inputs.user.connectors.carriers["prefill"].get(EXTRA, {}).get("kv_lease_duration")
    if not isinstance(seconds, int) or seconds < 1 or seconds == spec.lease_seconds:
        return inputs
    if "lease_seconds" in spec.model_fields_set:
        notes.warn(f"the connector's kv_lease_duration of {seconds} s overrides transfer.lease_seconds")
    transfer = spec.model_copy(update={"lease_seconds": seconds})
    return replace(inputs, topology=inputs.topology.model_copy(update={"transfer": transfer}))


def _with_one_cache_manager(inputs: PlanInputs, notes: Notes) -> PlanInputs:
    """vLLM turns its hybrid manager off for a cache that lacks it, and NIXL pairs no engines that differ."""
    user, model = inputs.user, inputs.model
    names = [{cache[NAME] for cache in stack.caches} for stack in user.connectors.stacks.values()]
    lacking = sorted(name for name in set.union(*names) if _TAKES_HYBRID.get(name) is False)
    unknown = sorted(set.union(*names) - set.intersection(*names) - _TAKES_HYBRID.keys())
    if lacking and model.has_state_layers:
        raise BadInputError(
            f"{lacking[0]} can't hold the state of this model's layers", "Remove that connector."
        )
    if unknown and not lacking and (model.has_state_layers or model.sliding_window):
        notes.warn(f"if {unknown[0]} lacks vLLM's hybrid KV cache manager, the roles' KV layouts will differ")
        return inputs
    if not (lacking or unknown) or user.anywhere(_NO_HYBRID):
        return inputs
    reason = f"{lacking[0]} lacks that manager" if lacking else f"{unknown[0]} may lack that manager"
    notes.choose(_NO_HYBRID, "on", reason + ", and both roles must lay KV out alike" * (len(names) > 1))
    args = {role: {_NO_HYBRID: True, **own} for role, own in user.args.items()}
    return replace(inputs, user=replace(user, args=args))
