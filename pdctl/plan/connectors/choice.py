"""Choosing the KV connector, and writing its config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pdctl.engine.environment import Engine
from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.connectors.ucx import choose_route
from pdctl.plan.inputs import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.result import Transfer
from pdctl.topology.schema import Role

KV_ROLES: dict[Role, str] = {"prefill": "kv_producer", "decode": "kv_consumer"}
_IDLE_KEYS = ("kv_rank", "kv_parallel_size")
_LEGACY_KEYS = (*_IDLE_KEYS, "kv_ip", "kv_buffer_size")


@dataclass(frozen=True)
class Link:
    """A transfer, with the kv-transfer-config that the roles share."""

    transfer: Transfer
    config: Mapping[str, Any]

    @property
    def has_host_buffer(self) -> bool:
        return self.config.get("kv_buffer_device") == "cpu"

    def config_for(self, role: Role, side_ports: Sequence[int]) -> dict[str, Any]:
        config = dict(self.config)
        if config.get("kv_role") != "kv_both":
            config["kv_role"] = KV_ROLES[role]
        if self.transfer.connector == "mooncake":
            config["kv_port"] = side_ports[0]
        return config

    def side_port_count(self, tensor_parallel: int) -> int:
        return {"nixl": 1, "custom": 1, "mooncake": tensor_parallel}.get(self.transfer.connector, 0)


def choose_link(inputs: Inputs, ranks: Mapping[Role, int], notes: Notes) -> Link:
    """`ranks` is each role's tensor-parallel size."""
    spec = inputs.topology.transfer
    if "unified" in ranks:
        return Link(Transfer("none", "a unified engine computes its own KV cache"), {})
    if isinstance(spec.connector, dict):
        return _raw(inputs, spec.connector, notes)
    obstacle = tmpfs_obstacle(inputs, ranks)
    if spec.connector == "tmpfs" and obstacle:
        fix = "Use `connector: auto`."
        if inputs.on_cpu and not supports(inputs.engine.version, Feature.TMPFS_CONNECTOR):
            fix = f"This one is {inputs.engine.version}: run `pdctl install`, or use `connector: auto`."
        raise BadInputError(f"the tmpfs connector can't be used: {obstacle}", fix)
    if spec.connector in ("auto", "tmpfs") and not obstacle:
        return _tmpfs(inputs)
    if spec.tmpfs.path:
        notes.warn("transfer.tmpfs.path has no effect without the tmpfs connector")
    if inputs.platform.uses_mooncake:
        if spec.connector == "nixl":
            raise BadInputError("NIXL can't reach an Ascend NPU's memory", "Use `connector: auto`.")
        return _mooncake(ranks)
    if spec.connector == "mooncake":
        raise BadInputError(
            "`connector: mooncake` is for Ascend; vLLM's own Mooncake connector needs another kind of proxy",
            "Use `connector: auto`.",
        )
    _check_nixl_ranks(ranks)
    if spec.connector == "nixl":
        why = "set in the topology"
    elif inputs.on_cpu:
        why = f"the tmpfs connector can't be used, since {obstacle}"
    else:
        why = "vLLM's connector for GPUs"
    return _nixl(inputs, {}, why, notes)


def tmpfs_obstacle(inputs: Inputs, ranks: Mapping[Role, int]) -> str | None:
    model, user = inputs.model, inputs.user
    is_recent = supports(inputs.engine.version, Feature.TMPFS_CONNECTOR)
    obstacles = {
        "it serves CPU engines only": not inputs.on_cpu,
        "the roles don't share a host's memory": not inputs.where.same_host,
        f"it needs vLLM {Feature.TMPFS_CONNECTOR.first} or later": not is_recent,
        "the model has state-space or linear-attention layers": model.has_state_layers,
        "the model has sliding-window attention": model.sliding_window
        and not user.common("disable-sliding-window"),
        "the model has latent attention": model.latent_size,
        "the model is an encoder-decoder": model.is_encoder_decoder,
        "speculative decoding is on": user.anywhere("speculative-config"),
        "the roles' tensor-parallel sizes differ": len(set(ranks.values())) > 1,
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def _tmpfs(inputs: Inputs) -> Link:
    extra = {"path": inputs.where.kv_dir, "lease_seconds": inputs.topology.transfer.lease_seconds}
    config = {
        "kv_connector": "TmpfsConnector",
        "kv_connector_module_path": "pdctl_connector.connector",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": extra,
    }
    reason = "decode copies each block once from prefill's shared pool, with no polling thread"
    return Link(Transfer("tmpfs", reason, kv_dir=inputs.where.kv_dir), config)


def _check_nixl_ranks(ranks: Mapping[Role, int]) -> None:
    fewer, more = sorted(ranks.values())
    if more % fewer:
        raise BadInputError(
            f"KV can't move between tensor-parallel sizes {fewer} and {more}",
            "Make one role's `tensor_parallel` a multiple of the other's.",
        )


def _nixl(inputs: Inputs, raw: Mapping[str, Any], why: str, notes: Notes) -> Link:
    spec, engine = inputs.topology.transfer, inputs.engine
    if "kv_buffer_device" in raw:
        spec = spec.model_copy(update={"buffer": "host" if raw["kv_buffer_device"] == "cpu" else "device"})
    if inputs.platform.name == "xpu" and not supports(engine.version, Feature.XPU_KV_BUFFER):
        if spec.buffer == "device":
            raise BadInputError(
                f"a device buffer on Intel GPUs needs vLLM {Feature.XPU_KV_BUFFER.first} or later",
                "Upgrade vLLM, or use `buffer: auto`.",
            )
        spec = spec.model_copy(update={"buffer": "host"})
    if engine.packages and not has_nixl(engine):
        notes.warn("the engine's environment has no nixl package, which this transfer needs")
    route = choose_route(spec, inputs.platform, engine.ucx_transports, inputs.where, notes)
    # Each of NIXL's own threads would spin on a core that a CPU engine computes on.
    extra = {"num_threads": 0} if inputs.on_cpu else {}
    extra |= {"kv_lease_duration": spec.lease_seconds, **raw.get("kv_connector_extra_config", {})}
    config = {
        "kv_connector": "NixlConnector",
        "kv_buffer_device": route.buffer,
        **_recompute_failed_loads(engine),
        **raw,
        "kv_connector_extra_config": extra,
    }
    reason = f"{why}; it uses {route.reason}"
    return Link(Transfer("nixl", reason, ucx_tls=route.tls, has_fallback=route.has_fallback), config)


def _recompute_failed_loads(engine: Engine) -> dict[str, str]:
    """Releases without the setting always recompute."""
    has_setting = supports(engine.version, Feature.KV_LOAD_FAILURE_POLICY)
    return {"kv_load_failure_policy": "recompute"} if has_setting else {}


def has_nixl(engine: Engine) -> bool:
    return any(name.startswith(("nixl", "rixl")) for name in engine.packages)


def _mooncake(ranks: Mapping[Role, int]) -> Link:
    if ranks["prefill"] < ranks["decode"]:
        raise BadInputError(
            "Mooncake on Ascend needs prefill's tensor-parallel size to be at least decode's",
            "Give both roles the same `tensor_parallel`.",
        )
    sizes = {role: {"dp_size": 1, "tp_size": size} for role, size in ranks.items()}
    config = {"kv_connector": "MooncakeConnectorV1", "kv_connector_extra_config": sizes}
    return Link(Transfer("mooncake", "vllm-ascend's connector for NPUs"), config)


def _raw(inputs: Inputs, given: Mapping[str, Any], notes: Notes) -> Link:
    name, extra = given["kv_connector"], given.get("kv_connector_extra_config", {})
    if not isinstance(extra, dict):
        raise BadInputError("kv_connector_extra_config must be a mapping", "Write it as {key: value}.")
    if "engine_id" in given:
        raise BadInputError("transfer.connector has an `engine_id`", "Remove it: each engine needs its own.")
    keys = _IDLE_KEYS if supports(inputs.engine.version, Feature.LEGACY_KV_KEYS) else _LEGACY_KEYS
    if dead := [key for key in keys if key in given]:
        notes.warn(f"left {' and '.join(dead)} out of the connector's config: vLLM ignores or rejects them")
    config = {key: value for key, value in given.items() if key not in dead}
    if name == "NixlConnector":
        if "shared_storage_path" in extra:
            notes.warn(
                "NixlConnector ignores shared_storage_path; "
                "`connector: tmpfs` with `tmpfs: {path: ...}` sends KV through a tmpfs"
            )
        return _nixl(inputs, config, "set in the topology", notes)
    if name in ("ExampleConnector", "SharedStorageConnector"):
        notes.warn(f"{name} is for debugging, and a long prompt kills decode: use `connector: tmpfs`")
    tls = inputs.topology.transfer.ucx_tls
    return Link(Transfer("custom", f"the topology's {name}", ucx_tls=None if tls == "auto" else tls), config)
