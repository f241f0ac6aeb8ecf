"""A Plan: everything that `up` will do, and why."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pdctl.connector.spare_tree import Process
from pdctl.connector.token_gap import TokenGap
from pdctl.engine.settings import EngineSettings
from pdctl.paths import cache_dir
from pdctl.topology.schema import PlatformName, ProxySpec, Role, SupervisorSpec

LOOPBACK = "127.0.0.1"
DEFAULT_TMPFS = "/dev/shm"
Connector = str  # a key of plan.connectors.CONNECTORS
Lender = Literal["worker"]


@dataclass(frozen=True)
class Site:
    """Where a deployment will run, apart from the hardware. By default, one host's loopback."""

    connector_dir: str  # goes on the engine's PYTHONPATH; holds the package `pdctl_connector`
    user_id: int = 0
    busy_ports: frozenset[int] = frozenset()  # no engine port is planned on these
    neighbour_ports: frozenset[int] = frozenset()  # other deployments'; a default proxy port avoids them too
    freed_ports: frozenset[int] = frozenset()  # of those two, free by now: only a topology may name them
    neighbour_cpus: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by deployment
    inherited_env: Mapping[str, str] = field(default_factory=dict)  # for extending PYTHONPATH and the like
    host_buffer: bool = False  # the faster transfer failed its canary: plan the fallback
    listen_host: str = LOOPBACK
    side_channel_host: str | None = LOOPBACK  # None: the caller sets the address variables itself
    interface: str | None = "lo"  # None: any network device
    role: Role | None = None  # only this one runs here, and the other on a host of its own
    same_host: bool = True  # the roles share memory: one host, or one pod
    kv_dir: str | None = None  # the tmpfs connector's folder; None: one of this user and deployment
    adapter_epoch: str = ""  # enters the fingerprint; a new one parts the KV of an adapter's old weights
    disk_caches: str = field(default_factory=lambda: os.path.realpath(cache_dir() / "kv"))  # by default


@dataclass(frozen=True)
class Instance:
    name: str  # prefill-0
    role: Role
    cpus: tuple[int, ...]  # its own: every thread stays within these, but for those on `borrow_cpus`
    rank_cpus: tuple[tuple[int, ...], ...]  # each rank's OpenMP team; empty on accelerators
    service_cpus: tuple[int, ...]  # of `cpus`, those set aside for the API server and scheduler, if any
    poll_cpus: tuple[int, ...]  # of `cpus`, those set aside for NIXL's polling threads, if any
    memory_nodes: tuple[int, ...]
    devices: tuple[int, ...]
    port: int
    side_ports: tuple[int, ...]
    launcher: tuple[str, ...]  # python -m MODULE, with numactl and taskset in front where the host has them
    settings: EngineSettings = field(repr=False)  # it may hold secrets
    tensor_parallel: int
    kv_cache_bytes: int  # for each rank
    binds_memory: bool  # whether the launcher does
    rank_nodes: tuple[int, ...] = ()  # the node that holds each rank's memory
    step_tokens: int | None = None  # a longer prompt takes several steps; None if unknown, or never
    rank_poll_cpus: tuple[int, ...] = ()  # of `poll_cpus`, the one for each rank's polling thread
    has_pool: bool = False  # each rank's KV cache is a file on the tmpfs, which other engines read
    borrow_cpus: tuple[int, ...] = ()  # other engines', which it may use while they are idle
    sibling_cpus: tuple[int, ...] = ()  # of `cpus`, where spare threads go while they have no borrowed core
    lender: Lender | None = None  # who says when it is idle; None if it neither lends nor borrows
    host: str = LOOPBACK  # the address that it listens on
    data_parallel: int = 1  # the `rank_` fields list every worker, in data, pipeline, tensor order
    fingerprint: str = ""  # a digest of all that decides its KV; equal for all engines of a plan
    checkpoint: str = ""  # for people: NAME@COMMIT, or a folder and its stamp
    adapter_stamps: Mapping[str, str] = field(default_factory=dict)  # of each adapter's weights, by its name
    adapter_limit: int | None = None  # the most loads of adapters in its life, with those at its start

    @property
    def argv(self) -> tuple[str, ...]:
        return (*self.launcher, *self.settings.argv())

    @property
    def env(self) -> Mapping[str, str]:
        """Added to pdctl's own."""
        return self.settings.env

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


@dataclass(frozen=True)
class Transfer:
    connector: Connector
    reason: str
    kv_dir: str | None = None  # the tmpfs connector's private folder
    ucx_tls: str | None = None
    has_fallback: bool = False  # planning again with Site.host_buffer gives a safer transfer
    may_be_bypassed: bool = False  # decode asks a cache first, whose loads the connector does not count


@dataclass(frozen=True)
class Mount:
    """A tmpfs that the deployment needs."""

    path: str
    size_bytes: int
    exists: bool  # else `up` mounts it


@dataclass(frozen=True)
class DiskCache:
    path: str
    limit_bytes: int


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    cpus: tuple[int, ...]  # where the proxy and the supervisor run
    settings: ProxySpec = field(default_factory=ProxySpec)


@dataclass(frozen=True)
class Choice:
    subject: str  # dtype
    value: str
    reason: str


@dataclass(frozen=True)
class Forecast:
    """A figure is None where it can't be told, or where this host has no engine for that work."""

    weight_bytes: int
    basis: str  # where the figures come from, or why there are none
    prompt_tokens: int  # of the request that they are for
    answer_tokens: int
    is_measured: bool = False
    prompt_tokens_per_second: float | None = None  # for a lone request
    token_gap_seconds: float | None = None  # likewise
    full_batch: int | None = None  # streams on one engine
    full_batch_token_gap_seconds: float | None = None
    requests_per_second: float | None = None
    users: int | None = None
    advice: str | None = None  # on a faster format of the weights


@dataclass(frozen=True)
class Plan:
    name: str
    model: str
    served_model: str  # the name that requests use
    platform: PlatformName
    dtype: str
    max_model_len: int
    block_size: int
    instances: tuple[Instance, ...]
    transfer: Transfer
    mounts: tuple[Mount, ...]
    proxy: Proxy
    choices: tuple[Choice, ...] = ()
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    model_assumed: bool = False  # its config could not be read, so sizes and shapes rest on a guess
    supervisor: SupervisorSpec = field(default_factory=SupervisorSpec)
    lease_seconds: int = 120
    token_gap: TokenGap = "auto"  # decodes read it from the KV folder, so it is in no engine's settings
    may_bind_memory: bool = True
    is_pooling: bool = False  # an embedding or reranking model, which generates nothing
    unpinned: tuple[str, ...] = ()  # warnings for a script, of what `up` would settle and it can't
    fingerprint_alias: str = ""  # one more served name for a script's engines, which only its proxy reads
    forecast: Forecast | None = None
    disk_cache: DiskCache | None = None
    spares: Mapping[str, Process] = field(default_factory=dict)  # by engine; none where they are off

    @property
    def fingerprint(self) -> str:
        """Of its engines' KV. All of them have the same."""
        return self.instances[0].fingerprint

    @property
    def is_one_role(self) -> bool:
        """Whether the other role of a split, and perhaps the proxy, run on other hosts."""
        return {instance.role for instance in self.instances} in ({"prefill"}, {"decode"})
