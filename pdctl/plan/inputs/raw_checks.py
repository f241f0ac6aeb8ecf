"""What a topology's raw connector configs ask of this engine, platform and model."""

from pdctl.engine.setting_table import KV_CONFIG_KEYS
from pdctl.errors import BadInputError
from pdctl.plan.inputs.raw_connectors import (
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
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.topology.spelling import nearest, shown

_USE_AUTO = f"Remove it from `transfer.connector` or `{FLAG}`, and pdctl chooses a connector."


def check_raw_connectors(inputs: Inputs) -> None:
    raw, spec, notes = inputs.user.connectors, inputs.topology.transfer, inputs.notes
    _warn_of_stray_keys(raw, notes)
    for name in raw.left_out:
        notes.warn(f"{name} is left out, since a unified engine has no other role to send KV to")
    for stack in raw.stacks.values():
        for cache in stack.caches:
            _check_cache(inputs, cache, notes)
    if inputs.topology.unified is None:
        _check_pair(inputs, raw, notes)
    if inputs.lease_seconds != spec.lease_seconds and "lease_seconds" in spec.model_fields_set:
        notes.warn(
            f"the connector's kv_lease_duration of {inputs.lease_seconds} s overrides transfer.lease_seconds"
        )


def _warn_of_stray_keys(raw: RawConnectors, notes: Notes) -> None:
    for config in raw.configs():
        if config.get("kv_role") and not has_valid_role(config):
            notes.warn(f"vLLM has no `kv_role` {shown(config['kv_role'])}, so pdctl fills it in: remove it")
        for key in sorted(config.keys() - KV_CONFIG_KEYS):
            meant = nearest(key, KV_CONFIG_KEYS, 0.8)
            fix = f"write `{meant}`" if meant else f"a connector's own keys go under {EXTRA}"
            notes.warn(f"vLLM may stop at {shown(key)} in {config[NAME]}'s config: {fix}")
    for stack in raw.stacks.values():
        if "kv_buffer_device" in stack.wrapper and "kv_buffer_device" not in stack.transfer_connector:
            notes.warn(
                f"`kv_buffer_device` on {stack.wrapper[NAME]} does not reach the connectors in it: "
                "use `transfer.buffer`"
            )


def _check_cache(inputs: Inputs, cache: Config, notes: Notes) -> None:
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


def _check_pair(inputs: Inputs, raw: RawConnectors, notes: Notes) -> None:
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
    buffers = {
        str(each["kv_buffer_device"])
        for each in raw.transfer_connectors.values()
        if "kv_buffer_device" in each
    }
    if len(buffers) > 1 and planned_by(raw.shared):
        raise BadInputError(
            "the roles' connectors differ in `kv_buffer_device`", "Remove both, and use `transfer.buffer`."
        )
    if [raw.transfer_connectors[role].get("kv_role") for role in KV_ROLES] == ["kv_consumer", "kv_producer"]:
        raise BadInputError(
            "prefill's `kv_role` is kv_consumer, and decode's is kv_producer", "Swap them, or leave them out."
        )
    for role, stack in raw.stacks.items():
        for name in (cache[NAME] for cache in stack.caches if cache[NAME] not in CACHES):
            notes.warn(
                f"{role}'s {name} is not a connector that pdctl knows. It is taken for a cache, which must "
                "leave `kv_transfer_params` alone: to have it carry the KV, name it alone under "
                "`transfer.connector`"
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
