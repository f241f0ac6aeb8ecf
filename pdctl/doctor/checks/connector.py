"""The connector settings of pasted commands."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from pdctl.doctor.checks.registry import Seen, check
from pdctl.doctor.facts import Facts
from pdctl.doctor.targets import is_final
from pdctl.engine.versions import Feature, supports

_ROLES = ("kv_producer", "kv_consumer", "kv_both")
_LEGACY_KEYS = ("kv_rank", "kv_parallel_size", "kv_ip", "kv_buffer_size")
_KEYS = (
    *("kv_connector", "kv_role", "engine_id", "kv_buffer_device", "kv_port", "kv_connector_extra_config"),
    *("kv_connector_module_path", "enable_permute_local_kv", "kv_load_failure_policy", *_LEGACY_KEYS),
)
_V0_CONNECTORS = ("PyNcclConnector", "SimpleConnector", "LMCacheConnector")
_CONNECTORS_BY_RELEASE = {
    "SharedStorageConnector": Feature.SHARED_STORAGE_CONNECTOR,
    "ExampleConnector": Feature.EXAMPLE_CONNECTOR,
    "P2pNcclConnector": Feature.P2P_NCCL_CONNECTOR,
    "NixlPullConnector": Feature.NIXL_PULL_AND_PUSH,
    "NixlPushConnector": Feature.NIXL_PULL_AND_PUSH,
}


def _configs(facts: Facts, prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for command in facts.commands:
        name = str(command.kv_config.get("kv_connector", ""))
        if command.kv_config and name.startswith(prefix):
            yield name, command.kv_config


def _shown(config: Mapping[str, Any], *keys: str) -> str:
    return json.dumps({key: config[key] for key in keys if key in config})[:400]


@check
def kv_config_not_json(facts: Facts) -> Seen | None:
    return next((Seen(c.kv_config_error, certain=False) for c in facts.commands if c.kv_config_error), None)


@check
def nixl_ignores_storage_path(facts: Facts) -> Seen | None:
    for _, config in _configs(facts, "Nixl"):
        extra = config.get("kv_connector_extra_config")
        if isinstance(extra, dict) and "shared_storage_path" in extra:
            evidence = _shown(config, "kv_connector", "kv_connector_extra_config")
            return Seen(evidence, {"path": str(extra["shared_storage_path"])[:300]})
    return None


@check
def kv_config_legacy_keys(facts: Facts) -> Seen | None:
    rejected = is_final(facts.vllm) and not supports(facts.vllm, Feature.LEGACY_KV_KEYS)
    for name, config in _configs(facts):
        keys = [key for key in _LEGACY_KEYS if key in config]
        if keys and (rejected or name.startswith("Nixl")):
            return Seen(_shown(config, *keys), {"keys": " and ".join(keys)}, certain=rejected)
    return None


@check
def kv_config_unknown_key(facts: Facts) -> Seen | None:
    for _, config in _configs(facts):
        for key in (key for key in config if key not in _KEYS):
            close = difflib.get_close_matches(key[:60], _KEYS, n=1)
            return Seen(_shown(config, key), {"key": key[:60], "meant": "".join(close)}, certain=False)
    return None


@check
def kv_role_wrong(facts: Facts) -> Seen | None:
    for name, config in _configs(facts):
        if name and config.get("kv_role") not in _ROLES and "$" not in str(config.get("kv_role")):
            return Seen(_shown(config, "kv_connector", "kv_role"))
    return None


@check
def connector_unknown(facts: Facts) -> Seen | None:
    for name, config in _configs(facts):
        feature = _CONNECTORS_BY_RELEASE.get(name)
        if feature and is_final(facts.vllm) and not supports(facts.vllm, feature):
            return Seen(f"{_shown(config, 'kv_connector')} with vLLM {facts.vllm}", {"connector": name})
    return None


@check
def connector_for_other_engine(facts: Facts) -> Seen | None:
    configs = [config for name, config in _configs(facts) if name in _V0_CONNECTORS]
    if not configs or any("V0 LLM engine" in line.text for line in facts.lines):
        return None
    on_v1 = any("EngineCore" in line.text or "V1 LLM engine" in line.text for line in facts.lines)
    return Seen(f"{_shown(configs[0], 'kv_connector')} names a connector of the V0 engine", certain=on_v1)


@check
def expandable_segments(facts: Facts) -> Seen | None:
    setting = facts.env.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "expandable_segments:True" not in setting:
        return None
    for command in facts.commands:
        flags = command.flags.keys()
        has_connector = command.kv_config.get("kv_connector") or "kv-offloading-size" in flags
        if has_connector and not flags & {"enable-sleep-mode", "enable-cumem-allocator"}:
            return Seen(f"PYTORCH_CUDA_ALLOC_CONF={setting} with a KV connector", certain=False)
    return None


@check
def example_connector_in_use(facts: Facts) -> Seen | None:
    names = ("ExampleConnector", "SharedStorageConnector")
    return next((Seen(_shown(c, "kv_connector")) for name, c in _configs(facts) if name in names), None)


@check
def kv_buffer_device_wrong(facts: Facts) -> Seen | None:
    for _, config in _configs(facts, "Nixl"):
        if facts.platform in ("cpu", "xpu") and config.get("kv_buffer_device") == "cuda":
            return Seen(f"{_shown(config, 'kv_buffer_device')} on {facts.platform}", certain=False)
    return None


@check
def roles_disagree(facts: Facts) -> Seen | None:
    commands = [c for c in facts.commands if str(c.kv_config.get("kv_connector")).startswith("Nixl")]
    for flag in ("dtype", "kv-cache-dtype", "block-size"):
        values = {command.flags[flag] for command in commands if flag in command.flags}
        if len(values) > 1:
            return Seen(f"--{flag} is {' and '.join(sorted(values))}", certain=False)
    return None
