"""The interface that each KV connector fills in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from pdctl.engine.flag_values import merged
from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.inputs.raw_connectors import Config, kv_role
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.platforms.base import Default
from pdctl.plan.result import DiskCache, Transfer
from pdctl.plan.shape import RoleShape
from pdctl.topology.schema import Role

Shapes = Mapping[Role, RoleShape]
RECOMPUTE_FAILED_LOADS = {"kv_load_failure_policy": "recompute"}


class UnusableError(BadInputError):
    """This connector can't serve the topology, so `connector: auto` tries the next."""


@dataclass(frozen=True)
class KvConnector:
    """The class says what holds for a connector anywhere. An object is one deployment's use of it."""

    name: ClassVar[str]  # in topologies, plans and `status`
    is_selectable: ClassVar[bool] = True  # by its name, and by `auto`
    transfers_kv: ClassVar[bool] = True
    has_leases: ClassVar[bool] = True  # it takes `transfer.lease_seconds`
    counts_transfers: ClassVar[bool] = False  # its metrics have bytes and failed loads
    fixes_parallel_sizes: ClassVar[bool] = False  # old and new engines can't pair once a size has changed
    uses_nixl: ClassVar[bool] = False  # so it needs that package, a probe of UCX, and a polling thread
    keeps_pools: ClassVar[bool] = False  # KV caches are files on a tmpfs, so it can't span hosts
    prefill_scheduler: ClassVar[str] = ""  # classes for vLLM's --scheduler-cls that come with the connector
    decode_scheduler: ClassVar[str] = ""
    handles_chunked_prefill: ClassVar[bool] = True  # known to, so that a default may cut prompts further
    proxy_protocol: ClassVar[str] = "nixl"  # the proxy's `connector` setting
    side_ports: ClassVar[Mapping[Role, int]] = {
        "prefill": 5600,
        "decode": 5700,
        "unified": 5800,
    }  # each role's first
    pod_side_port: ClassVar[int] = 5600  # the first in a pod
    address_variables: ClassVar[tuple[str, ...]] = ()  # take the engine's own address
    node_files: ClassVar[tuple[str, ...]] = ()  # a pod needs these from its node

    transfer: Transfer
    config: Mapping[str, Any]  # the part of --kv-transfer-config that the roles share
    role_configs: Mapping[Role, Config] = field(default_factory=dict)  # the topology's keys, on top of that
    disk_cache: DiskCache | None = None

    @classmethod
    def set_up(cls, inputs: Inputs, shapes: Shapes, why: str, notes: Notes) -> "KvConnector":
        """`why` it was chosen is empty for a first choice."""
        raise NotImplementedError

    @classmethod
    def pairs_unequal_sizes(cls, inputs: Inputs) -> bool:
        """Whether it is at hand for roles whose tensor-parallel sizes differ."""
        return False

    @property
    def has_host_buffer(self) -> bool:
        """Whether KV passes through a copy of the whole cache in host memory."""
        return self.config.get("kv_buffer_device") == "cpu"

    @property
    def copies_blocks_once(self) -> bool:
        """Whether prefill copies a block to the host buffer only in the step that allocates it."""
        return False

    @property
    def stages(self) -> bool:
        """Whether prefill copies finished prompts to a file on the tmpfs, and keeps its cache to itself."""
        return False

    @property
    def shares_caches(self) -> bool:
        """Whether an engine can read blocks out of another's prefix cache."""
        return False

    def keeps_windows(self, inputs: Inputs) -> bool:
        """Whether vLLM is known to keep only a window's KV beside it. Else the plan counts all of it."""
        is_recent = supports(inputs.engine.version, Feature.WINDOWED_TRANSFER)
        return not self.transfers_kv or (is_recent and (self.uses_nixl or self.keeps_pools))

    def with_staging(self, size: int) -> "KvConnector":
        return self

    def with_identity(self, digest: str) -> "KvConnector":
        """As one that refuses KV from an engine with another digest of its settings, if it can."""
        return self

    def with_pool(self, role: Role) -> "KvConnector":
        """As an engine uses it whose KV cache is a file on the tmpfs."""
        return self

    def disk_obstacle(self, inputs: Inputs, shapes: Shapes) -> str | None:
        """Why its engines can't keep KV on disk."""
        return f"it needs the tmpfs connector, and this plan has {self.name}"

    def with_disk_cache(self, inputs: Inputs, cache: DiskCache) -> "KvConnector":
        return replace(self, disk_cache=cache)._with_extra(disk_path=cache.path, disk_bytes=cache.limit_bytes)

    def _with_extra(self, **keys: object) -> "KvConnector":
        extra = {**self.config["kv_connector_extra_config"], **keys}
        return replace(self, config={**self.config, "kv_connector_extra_config": extra})

    def side_port_count(self, shape: RoleShape) -> int:
        return 0

    def first_side_port(self, role: Role) -> int:
        return self.side_ports[role]

    def role_env(self, inputs: Inputs, role: Role) -> dict[str, str]:
        return {}

    def env_defaults(self, inputs: Inputs, role: Role) -> Sequence[Default]:
        """Variables that the plan explains."""
        return ()

    def instance_env(self, side_ports: Sequence[int]) -> dict[str, str]:
        return {}

    def instance_config(self, role: Role, side_ports: Sequence[int]) -> dict[str, Any] | None:
        """One engine's --kv-transfer-config, or its part in a MultiConnector."""
        config = merged(self.config, self.role_configs.get(role, {}))
        return {**config, "kv_role": kv_role(config, role)}


def way_back_to_auto(inputs: Inputs) -> str:
    is_flag = inputs.topology.transfer.connector == "auto" and inputs.user.connectors.shared
    return "Remove it from `kv-transfer-config`." if is_flag else "Use `connector: auto`."


def tensor_sizes(shapes: Shapes) -> list[int]:
    """The different ones, ascending."""
    return sorted({shape.tensor_parallel for shape in shapes.values()})
