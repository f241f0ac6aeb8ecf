"""Each role's command, as far as it holds on any host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pdctl.engine.settings import EngineSettings
from pdctl.plan.command.fingerprint import fingerprint_alias
from pdctl.plan.command.references import unpinned
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.inputs.owned import OwnedSetting
from pdctl.plan.inputs.raw_connectors import FLAG, Stack
from pdctl.plan.memory.result import Sized
from pdctl.plan.notes import Notes
from pdctl.plan.shape import RoleShape
from pdctl.topology.schema import PlatformName, Role


@dataclass(frozen=True)
class EngineConfig:
    role: Role
    shape: RoleShape
    kv_cache_bytes: int  # for each rank; 0 leaves it to vLLM
    memory_bytes: int  # one engine's host memory, estimated; a pool on a tmpfs counts
    pool_bytes: int  # what one engine takes of the tmpfs
    launcher: tuple[str, ...]  # python -m MODULE
    settings: EngineSettings
    connector: KvConnector
    stack: Stack  # the topology's own connectors, around `connector`
    owned: tuple[OwnedSetting, ...]  # what the topology says of settings that each engine gets from the plan
    step_tokens: int | None  # a longer prompt takes several steps; None if unknown, or never

    @property
    def side_port_count(self) -> int:
        """The consecutive ports that one engine needs: its connector's, and then one where its ranks meet."""
        return self.connector.side_port_count(self.shape) + (self.shape.data_parallel > 1)

    def on_ports(self, port: int, side_ports: Sequence[int]) -> EngineSettings:
        """One engine's settings."""
        connector = self.connector.with_pool(self.role) if self.pool_bytes else self.connector
        kv_config = self.stack.around(connector.instance_config(self.role, side_ports), self.role, port)
        meeting = side_ports[-1] if self.shape.data_parallel > 1 else None
        settings = self.settings.with_flags(
            {"port": port, "data-parallel-rpc-port": meeting, FLAG: kv_config}
        )
        return settings.with_env(self.connector.instance_env(side_ports))


@dataclass(frozen=True)
class DeploymentConfig:
    sized: Sized
    roles: Mapping[Role, EngineConfig]
    address_variables: tuple[str, ...]  # each takes the address at which other engines reach this one
    fingerprint: str
    notes: Notes

    @property
    def platform(self) -> PlatformName:
        return self.sized.candidate.inputs.platform.name

    @property
    def connector(self) -> KvConnector:
        return self.sized.candidate.connector

    @property
    def fingerprint_alias(self) -> str:
        return fingerprint_alias(self.sized, self.fingerprint)

    @property
    def unpinned(self) -> tuple[str, ...]:
        model = self.sized.candidate.inputs.model
        return tuple({text: None for role in self.roles.values() for text in unpinned(role.settings, model)})

    @property
    def can_share_decode_cache(self) -> bool:
        """Whether other engines could read it, given room on the tmpfs."""
        return (
            self.connector.shares_caches
            and self.roles["decode"].settings.get("enable-prefix-caching") is not False
        )

    def with_shared_decode_cache(self) -> "DeploymentConfig":
        decode = replace(self.roles["decode"], pool_bytes=self.sized.pool_bytes("decode"))
        return replace(self, roles={**self.roles, "decode": decode})
