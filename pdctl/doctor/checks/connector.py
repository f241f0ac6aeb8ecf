"""The connector settings of pasted commands."""

import json
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pdctl.doctor.facts import Facts, meaning
from pdctl.doctor.hits import Hit, seen
from pdctl.doctor.targets import is_final
from pdctl.engine.setting_table import KV_CONFIG_KEYS, LEGACY_KV_KEYS, SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.engine.versions import Feature, supports

_ROLES = ("kv_producer", "kv_consumer", "kv_both")
_V0_CONNECTORS = ("PyNcclConnector", "SimpleConnector", "LMCacheConnector")
_CONNECTORS_BY_RELEASE = {
    "SharedStorageConnector": Feature.SHARED_STORAGE_CONNECTOR,
    "ExampleConnector": Feature.EXAMPLE_CONNECTOR,
    "P2pNcclConnector": Feature.P2P_NCCL_CONNECTOR,
    "NixlPullConnector": Feature.NIXL_PULL_AND_PUSH,
    "NixlPushConnector": Feature.NIXL_PULL_AND_PUSH,
}


def _shown(config: Mapping[str, Any], *keys: str) -> str:
    return json.dumps({key: config[key] for key in keys if key in config})[:400]


def connector_keys(facts: Facts) -> Iterator[Hit]:
    rejects_legacy = is_final(facts.vllm) and not supports(facts.vllm, Feature.LEGACY_KV_KEYS)
    for command in facts.commands:
        config, is_nixl = command.kv_config, command.connector.startswith("Nixl")
        if command.kv_config_error:
            yield seen("kv-config-not-json", command.kv_config_error, certain=False)
        if (legacy := [key for key in LEGACY_KV_KEYS if key in config]) and (rejects_legacy or is_nixl):
            values = {"keys": " and ".join(legacy)}
            yield seen("kv-config-legacy-keys", _shown(config, *legacy), values, certain=rejects_legacy)
        if (key := next((key for key in config if key not in KV_CONFIG_KEYS), None)) is not None:
            values = {"key": key[:60], "meant": "".join(get_close_matches(key[:60], KV_CONFIG_KEYS, n=1))}
            yield seen("kv-config-unknown-key", _shown(config, key), values, certain=False)
        role, extra = config.get("kv_role"), config.get("kv_connector_extra_config")
        if command.connector and role not in _ROLES and "$" not in str(role):
            yield seen("kv-role-wrong", _shown(config, "kv_connector", "kv_role"))
        if is_nixl and isinstance(extra, dict) and "shared_storage_path" in extra:
            evidence = _shown(config, "kv_connector", "kv_connector_extra_config")
            yield seen(
                "nixl-ignores-storage-path", evidence, {"path": str(extra["shared_storage_path"])[:300]}
            )
        if is_nixl and facts.platform in ("cpu", "xpu") and config.get("kv_buffer_device") == "cuda":
            evidence = f"{_shown(config, 'kv_buffer_device')} on {facts.platform}"
            yield seen("kv-buffer-device-wrong", evidence, certain=False)


def connector_names(facts: Facts) -> Iterator[Hit]:
    for command in facts.commands:
        name, shown = command.connector, _shown(command.kv_config, "kv_connector")
        feature = _CONNECTORS_BY_RELEASE.get(name)
        if feature and is_final(facts.vllm) and not supports(facts.vllm, feature):
            yield seen("connector-unknown", f"{shown} with vLLM {facts.vllm}", {"connector": name})
        if name in ("ExampleConnector", "SharedStorageConnector"):
            yield seen("example-connector-in-use", shown)
        if name in _V0_CONNECTORS and not any("V0 LLM engine" in line.text for line in facts.lines):
            on_v1 = any("EngineCore" in line.text or "V1 LLM engine" in line.text for line in facts.lines)
            evidence = f"{shown} names a connector of the V0 engine"
            yield seen("connector-for-other-engine", evidence, certain=on_v1)


def allocator(facts: Facts) -> Iterator[Hit]:
    for command in facts.commands:
        settings = EngineSettings({flag: value or True for flag, value in command.flags.items()}, facts.env)
        if (command.connector or "kv-offloading-size" in settings) and settings.breaks_connectors():
            evidence = f"PYTORCH_CUDA_ALLOC_CONF={facts.env['PYTORCH_CUDA_ALLOC_CONF']} with a KV connector"
            yield seen("expandable-segments", evidence, certain=False)


def roles(facts: Facts) -> Iterator[Hit]:
    """Only flags that both give are compared, since a pasted command may be cut short."""
    commands = [command for command in facts.commands if command.connector.startswith("Nixl")]
    for flag in (name for name, row in SETTINGS.items() if row.shapes and row.must_match):
        values = {command.flags[flag] for command in commands if flag in command.flags}
        if len({meaning(flag, value) for value in values}) > 1:
            yield seen("roles-disagree", f"--{flag} is {' and '.join(sorted(values))}", certain=False)


CHECKS = (connector_keys, connector_names, allocator, roles)
