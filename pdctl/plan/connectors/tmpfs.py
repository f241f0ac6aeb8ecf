"""pdctl's own connector for CPU engines on one host. Its code is in pdctl/connector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pdctl.engine.versions import Feature, supports
from pdctl.plan.connectors.base import KvConnector, Ranks, UnusableError, recompute_failed_loads
from pdctl.plan.inputs import PlanInputs
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.plan.result import Transfer
from pdctl.topology.schema import Role


class Tmpfs(KvConnector):
    name = "tmpfs"
    counts_transfers = True
    fixes_parallel_sizes = True
    keeps_pools = True
    prefill_scheduler = "pdctl_connector.shortest_first.ShortestFirstScheduler"
    proxy_protocol = "tmpfs"

    @classmethod
    def set_up(
        cls, inputs: PlanInputs, ranks: Ranks, raw: Mapping[str, Any], why: str, notes: Notes
    ) -> KvConnector:
        if obstacle := _obstacle(inputs, ranks):
            fix = "Use `connector: auto`."
            if inputs.on_cpu and not supports(inputs.engine.version, Feature.TMPFS_CONNECTOR):
                fix = f"This one is {inputs.engine.version}: run `pdctl install`, or use `connector: auto`."
            raise UnusableError(f"the tmpfs connector can't be used, since {obstacle}", fix)
        extra = {"path": inputs.site.kv_dir, "lease_seconds": inputs.topology.transfer.lease_seconds}
        config = {
            "kv_connector": "TmpfsConnector",
            "kv_connector_module_path": "pdctl_connector.connector",
            **recompute_failed_loads(inputs.engine),
            "kv_connector_extra_config": extra,
        }
        reason = "decode copies each block once from prefill's shared pool, with no polling thread"
        return cls(Transfer(cls.name, reason, kv_dir=inputs.site.kv_dir), config)

    def with_pool(self, role: Role) -> KvConnector:
        if role == "prefill":  # it always has one
            return self
        extra = {**self.config["kv_connector_extra_config"], "share_cache": True}
        return replace(self, config={**self.config, "kv_connector_extra_config": extra})

    def role_env(self, inputs: PlanInputs, role: Role) -> dict[str, str]:
        return {"PYTHONPATH": inputs.site.connector_dir}

    def env_defaults(self, inputs: PlanInputs, role: Role) -> Sequence[Default]:
        return inputs.platform.copy_env if role == "decode" and inputs.arch == "x86_64" else ()


def _obstacle(inputs: PlanInputs, ranks: Ranks) -> str | None:
    model, user = inputs.model, inputs.user
    is_recent = supports(inputs.engine.version, Feature.TMPFS_CONNECTOR)
    is_auto = inputs.topology.transfer.connector == "auto"
    obstacles = {
        "it serves CPU engines only": not inputs.on_cpu,
        "the roles don't share a host's memory": not inputs.site.same_host,
        f"it needs vLLM {Feature.TMPFS_CONNECTOR.first} or later": not is_recent,
        "the model has state-space or linear-attention layers": is_auto and model.has_state_layers,
        "the model has sliding-window attention": is_auto
        and model.sliding_window
        and not user.common("disable-sliding-window"),
        "the model has latent attention": is_auto and model.latent_size,
        "the model is an encoder-decoder": model.is_encoder_decoder,
        "speculative decoding is on": user.speculates,
        "the roles' tensor-parallel sizes differ": len(set(ranks.values())) > 1,
    }
    return next((text for text, applies in obstacles.items() if applies), None)
