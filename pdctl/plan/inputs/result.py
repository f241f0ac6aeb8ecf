"""What holds for every candidate."""

from collections.abc import Mapping
from dataclasses import dataclass

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.host.machine import Core, Host
from pdctl.plan.inputs.user_settings import UserSettings
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Platform
from pdctl.plan.result import DEFAULT_TMPFS, Site
from pdctl.topology.schema import Role, RoleSpec, Topology


@dataclass(frozen=True)
class Inputs:
    topology: Topology
    roles: Mapping[Role, RoleSpec]  # those that run on this host
    user: UserSettings
    platform: Platform
    engine: Engine
    model: Model
    site: Site
    host: Host | None  # None in a cluster, whose nodes are not known
    arch: str
    notes: Notes
    prefill_cores: tuple[Core, ...] = ()  # its part of those that either role may have, if not the usual half
    prefill_devices: int = 0  # likewise, how many devices

    @property
    def on_cpu(self) -> bool:
        return self.platform.name == "cpu"

    @property
    def cpu_flags(self) -> frozenset[str]:
        return self.host.flags if self.host else frozenset()

    @property
    def may_share(self) -> bool:
        return self.topology.oversubscribe or self.topology.fallback == "split"

    @property
    def tmpfs_path(self) -> str:
        return (not self.topology.unified and self.topology.transfer.tmpfs.path) or DEFAULT_TMPFS

    @property
    def kv_dir(self) -> str:
        return self.site.kv_dir or f"{self.tmpfs_path}/pdctl-{self.site.user_id}-{self.topology.name}"

    @property
    def lease_seconds(self) -> int:
        return self.user.connectors.lease_seconds or self.topology.transfer.lease_seconds

    @property
    def is_pooling(self) -> bool:
        """Whether the engines give embeddings or scores, and no text."""
        if runner := self.user.common("runner"):
            return bool(runner == "pooling")
        return self.model.is_pooling or self.user.common("convert") not in (None, "none")

    @property
    def has_basic_latent_kernel(self) -> bool:
        """Without AMX, vLLM's CPU code for latent attention has no chunked prefill or prefix cache."""
        return bool(self.on_cpu and self.model.latent_size) and "amx_tile" not in self.cpu_flags
