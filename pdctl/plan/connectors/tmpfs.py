"""pdctl's own connector for engines on one host. Its code is in pdctl/connector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pdctl.engine.versions import Feature, supports
from pdctl.plan.connectors.base import KvConnector, Ranks, UnusableError, recompute_failed_loads
from pdctl.plan.inputs import PlanInputs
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
    proxy_protocol = "tmpfs"

    is_staged: bool = False
    can_match_prefixes: bool = True

    @classmethod
    def set_up(
        cls, inputs: PlanInputs, ranks: Ranks, raw: Mapping[str, Any], why: str, notes: Notes
    ) -> KvConnector:
        if obstacle := _obstacle(inputs, ranks):
            is_old = inputs.on_cpu and not supports(inputs.engine.version, _needed_feature(inputs))
            fix = f"This one is {inputs.engine.version}: run `pdctl install`." if is_old else ""
            raise UnusableError(f"the tmpfs connector can't be used, since {obstacle}", fix)
        extra = {"path": inputs.site.kv_dir, "lease_seconds": inputs.topology.transfer.lease_seconds}
        config = {
            "kv_connector": "TmpfsConnector",
            "kv_connector_module_path": "pdctl_connector.connector",
            **recompute_failed_loads(inputs.engine),
            "kv_connector_extra_config": extra,
        }
        reason = "decode copies each block once from prefill's shared pool, with no polling thread"
        if is_staged := _is_staged(inputs):
            reason = "prefill copies each finished prompt to a shared staging file, and decode copies it out"
        if not inputs.on_cpu:
            notes.warn(f"no model has been served through the tmpfs connector on {inputs.platform.name} yet")
        model = inputs.model
        return cls(
            Transfer(cls.name, reason, kv_dir=inputs.site.kv_dir),
            config,
            is_staged=is_staged,
            can_match_prefixes=not (
                model.has_state_layers or model.has_chunked_attention or inputs.has_basic_latent_kernel
            ),
        )

    @classmethod
    def can_serve(cls, inputs: PlanInputs, ranks: Ranks) -> bool:
        return _obstacle(inputs, ranks) is None

    @property
    def stages(self) -> bool:
        return self.is_staged

    @property
    def shares_caches(self) -> bool:
        return self.can_match_prefixes and not self.is_staged

    def with_staging(self, size: int) -> KvConnector:
        return self._with_extra(staging_bytes=size) if size else self

    def with_pool(self, role: Role) -> KvConnector:
        return self if role == "prefill" else self._with_extra(share_cache=True)  # prefill always has one

    def _with_extra(self, **keys: object) -> KvConnector:
        extra = {**self.config["kv_connector_extra_config"], **keys}
        return replace(self, config={**self.config, "kv_connector_extra_config": extra})

    def role_env(self, inputs: PlanInputs, role: Role) -> dict[str, str]:
        return {"PYTHONPATH": inputs.site.connector_dir}

    def env_defaults(self, inputs: PlanInputs, role: Role) -> Sequence[Default]:
        return inputs.platform.copy_env if role == "decode" and inputs.arch == "x86_64" else ()


def has_plain_attention(inputs: PlanInputs) -> bool:
    return not (_has_cache_groups(inputs) or inputs.model.latent_size)


def _has_cache_groups(inputs: PlanInputs) -> bool:
    has_windows = inputs.model.sliding_window and not inputs.user.common("disable-sliding-window")
    return bool(has_windows or inputs.model.has_state_layers)


def _is_staged(inputs: PlanInputs) -> bool:
    return not inputs.on_cpu or bool(inputs.topology.transfer.tmpfs.staging)


def _needed_feature(inputs: PlanInputs) -> Feature:
    is_simple = not (_has_cache_groups(inputs) or _is_staged(inputs))
    return Feature.TMPFS_CONNECTOR if is_simple else Feature.TRANSFER_RESULTS


def _obstacle(inputs: PlanInputs, ranks: Ranks) -> str | None:
    platform, feature = inputs.platform, _needed_feature(inputs)
    shards = {str(args.get("decode-context-parallel-size") or 1) for args in inputs.user.args.values()}
    obstacles = {
        f"it can't reach the memory of an {platform.device_name}": not (inputs.on_cpu or platform.transports),
        "the roles don't share a host's memory": not inputs.site.same_host,
        f"it needs vLLM {feature.first} or later here": not supports(inputs.engine.version, feature),
        "the model has sparse attention": inputs.model.has_sparse_attention,
        "speculative decoding is on": inputs.user.speculates,
        "context parallelism spreads a block's tokens over the ranks": shards != {"1"},
        "the roles' tensor-parallel sizes differ": len(set(ranks.values())) > 1,
    }
    return next((text for text, applies in obstacles.items() if applies), None)
