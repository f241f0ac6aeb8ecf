"""pdctl's own connector for engines on one host. Its code is in pdctl/connector."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdctl.engine.versions import Feature, supports
from pdctl.plan.connectors.base import (
    RECOMPUTE_FAILED_LOADS,
    KvConnector,
    Shapes,
    UnusableError,
    tensor_sizes,
)
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.plan.result import Transfer
from pdctl.topology.schema import Role


@dataclass(frozen=True)
class Tmpfs(KvConnector):
    name = "tmpfs"
    counts_transfers = True
    fixes_parallel_sizes = True
    keeps_pools = True
    prefill_scheduler = "pdctl_connector.shortest_first.ShortestFirstScheduler"
    decode_scheduler = "pdctl_connector.streams_first.StreamsFirstScheduler"
    proxy_protocol = "tmpfs"

    is_staged: bool = False
    can_match_prefixes: bool = True

    @classmethod
    def set_up(cls, inputs: Inputs, shapes: Shapes, why: str, notes: Notes) -> KvConnector:
        if obstacle := _obstacle(inputs, shapes):
            is_old = inputs.on_cpu and not supports(inputs.engine.version, _needed_feature(inputs))
            fix = f"This one is {inputs.engine.version}: run `pdctl install`." if is_old else ""
            raise UnusableError(f"the tmpfs connector can't be used, since {obstacle}", fix)
        reason = "decode copies each block once from prefill's shared pool, with no polling thread"
        if is_staged := _is_staged(inputs):
            reason = "prefill copies each finished prompt to a shared staging file, and decode copies it out"
        if not inputs.on_cpu:
            notes.warn(f"no model has been served through the tmpfs connector on {inputs.platform.name} yet")
        return cls(
            Transfer(cls.name, reason, kv_dir=inputs.kv_dir),
            connector_config(inputs),
            is_staged=is_staged,
            can_match_prefixes=_prefix_obstacle(inputs) is None,
        )

    @classmethod
    def can_serve(cls, inputs: Inputs, shapes: Shapes) -> bool:
        return _obstacle(inputs, shapes) is None

    @property
    def stages(self) -> bool:
        return self.is_staged

    @property
    def shares_caches(self) -> bool:
        return self.can_match_prefixes and not self.is_staged

    def with_staging(self, size: int) -> KvConnector:
        return self._with_extra(staging_bytes=size) if size else self

    def with_identity(self, digest: str) -> KvConnector:
        return self._with_extra(kv_identity=digest)

    def with_pool(self, role: Role) -> KvConnector:
        return self if role == "prefill" else self._with_extra(share_cache=True)  # prefill always has one

    def disk_obstacle(self, inputs: Inputs, shapes: Shapes) -> str | None:
        return disk_obstacle(inputs, shapes)

    def env_defaults(self, inputs: Inputs, role: Role) -> Sequence[Default]:
        return inputs.platform.copy_env if role == "decode" and inputs.arch == "x86_64" else ()


def connector_config(inputs: Inputs) -> dict[str, object]:
    return {
        "kv_connector": "TmpfsConnector",
        "kv_connector_module_path": "pdctl_connector.connector",
        **RECOMPUTE_FAILED_LOADS,
        "kv_connector_extra_config": {"path": inputs.kv_dir, "lease_seconds": inputs.lease_seconds},
    }


def disk_obstacle(inputs: Inputs, shapes: Shapes) -> str | None:
    if not inputs.on_cpu:
        return "it is written only from a KV cache in host memory"
    if _is_staged(inputs):
        return "`transfer.tmpfs.staging` keeps each engine's blocks to itself"
    return _prefix_obstacle(inputs) or _obstacle(inputs, shapes)


def _prefix_obstacle(inputs: Inputs) -> str | None:
    """Why an engine can't load a prompt's start that another has computed."""
    obstacles = {
        "the model's layers keep a state, which changes in place": inputs.model.has_state_layers,
        "the model has chunked attention": inputs.model.has_chunked_attention,
        "without AMX, vLLM has no prefix cache for latent attention": inputs.has_basic_latent_kernel,
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def has_plain_attention(inputs: Inputs) -> bool:
    return not (_has_cache_groups(inputs) or inputs.model.latent_size)


def _has_cache_groups(inputs: Inputs) -> bool:
    has_windows = inputs.model.sliding_window and not inputs.user.common("disable-sliding-window")
    return bool(has_windows or inputs.model.has_state_layers)


def _is_staged(inputs: Inputs) -> bool:
    return not inputs.on_cpu or bool(inputs.topology.transfer.tmpfs.staging and not inputs.topology.unified)


def _needed_feature(inputs: Inputs) -> Feature:
    is_simple = not (_has_cache_groups(inputs) or _is_staged(inputs))
    return Feature.TMPFS_CONNECTOR if is_simple else Feature.TRANSFER_RESULTS


def _obstacle(inputs: Inputs, shapes: Shapes) -> str | None:
    platform, feature = inputs.platform, _needed_feature(inputs)
    obstacles = {
        f"it can't reach the memory of an {platform.device_name}": not (inputs.on_cpu or platform.transports),
        "the roles don't share a host's memory": not (inputs.site.same_host or "unified" in shapes),
        f"it needs vLLM {feature.first} or later here": not supports(inputs.engine.version, feature),
        "the model has sparse attention": inputs.model.has_sparse_attention,
        **(_speculation_obstacles(inputs) if inputs.user.speculates else {}),
        "context parallelism spreads a block's tokens over the ranks": inputs.user.anywhere(
            "decode-context-parallel-size"
        ),
        "the roles' tensor-parallel sizes differ": len(tensor_sizes(shapes)) > 1,
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def _speculation_obstacles(inputs: Inputs) -> dict[str, object]:
    drafts = [settings.meaning("speculative-config") for settings in inputs.user.settings.values()]
    return {
        "speculative decoding works over it only on CPUs, and without staging": _is_staged(inputs),
        "speculative decoding gives a request several states": inputs.model.has_state_layers,
        "the roles' drafts add different layers to the KV cache": drafts[0] != drafts[-1],
        # vLLM groups a draft's layers with the target's by rules of its own, which nobody has tried here.
        "a draft with KV layers needs a model without windows": drafts[0] and _has_cache_groups(inputs),
    }
