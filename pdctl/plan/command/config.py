"""Each role's flags, connector and environment, which hold on any host."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.plan.advice import with_tried_advice
from pdctl.plan.command.defaults import role_args, role_env
from pdctl.plan.command.doubts import warn_of_doubts
from pdctl.plan.command.host_buffer import guard_host_buffer
from pdctl.plan.command.owned import Claim, Conflict, conflicts, refuse_conflicts
from pdctl.plan.command.parallelism import refuse_parallelism
from pdctl.plan.command.raw_connectors import Stack
from pdctl.plan.command.rejected import refuse_what_vllm_rejects
from pdctl.plan.command.scheduling import step_tokens
from pdctl.plan.command.user_settings import read_user_settings
from pdctl.plan.connectors import choose_connector
from pdctl.plan.connectors.base import KvConnector
from pdctl.plan.connectors.choice import leans_to_nixl
from pdctl.plan.connectors.raw import check_raw_connectors, warn_of_unused_keys
from pdctl.plan.inputs import PlanInputs, gather_inputs
from pdctl.plan.memory.fit import shapes_without_host, size_without_host
from pdctl.plan.memory.shm import LARGEST_QUEUE_BYTES
from pdctl.plan.memory.sizes import (
    POOL_HEADER_BYTES,
    SERVICE_BYTES,
    WORKER_BYTES,
    Sizes,
    check_parallel_sizes,
)
from pdctl.plan.model_checks import check_model
from pdctl.plan.notes import Notes
from pdctl.plan.placement.ports import ENGINE_PORTS, event_ports
from pdctl.plan.result import LOOPBACK, Choice, Site
from pdctl.topology.schema import PlatformName, Role, Topology

_DEVICE_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # as pdctl numbers cards on any host


@dataclass(frozen=True)
class EngineConfig:
    role: Role
    replicas: int
    tensor_parallel: int
    kv_cache_bytes: int  # for each rank; 0 leaves it to vLLM
    memory_bytes: int  # one instance's host memory, estimated; a pool on a tmpfs counts
    side_port_count: int  # consecutive ports that one instance needs beside its own
    launcher: tuple[str, ...]  # python -m MODULE
    args: Mapping[str, Any]
    env: Mapping[str, str]
    connector: KvConnector
    has_pool: bool  # its KV cache is a file on the tmpfs, or its staging file is
    stack: Stack  # the topology's own connectors, around `connector`
    claims: tuple[Claim, ...]  # what the topology says of settings that each instance gets from the plan
    staging_bytes: int = 0  # for each rank
    step_tokens: int | None = None  # a longer prompt takes several steps; None if unknown, or never

    @property
    def pool_bytes(self) -> int:
        """What one instance takes of the tmpfs."""
        size = self.staging_bytes or self.kv_cache_bytes
        return self.tensor_parallel * (size + POOL_HEADER_BYTES) if self.has_pool else 0

    def command(self, port: int, side_ports: Sequence[int] = ()) -> tuple[tuple[str, ...], dict[str, str]]:
        """One instance's argv and environment."""
        refuse_conflicts(self.conflicts(port, side_ports))
        args, env = self._settings(port, side_ports)
        return (*self.launcher, *(word for item in args.items() for word in _words(*item))), env

    def conflicts(self, port: int, side_ports: Sequence[int]) -> list[Conflict]:
        args, env = self._settings(port, side_ports)
        return conflicts(self.claims, {**args, **env})

    def _settings(self, port: int, side_ports: Sequence[int]) -> tuple[dict[str, Any], dict[str, str]]:
        connector = self.connector.with_pool(self.role) if self.has_pool else self.connector
        kv_config = self.stack.around(connector.instance_config(self.role, side_ports), self.role, port)
        args = {**self.args, "port": port, "kv-transfer-config": kv_config}
        env = {**self.env, **self.connector.instance_env(side_ports)}
        return args, env


@dataclass(frozen=True)
class DeploymentConfig:
    platform: PlatformName
    served_model: str
    dtype: str
    max_model_len: int
    block_size: int
    connector: KvConnector
    roles: Mapping[Role, EngineConfig]
    address_variables: tuple[str, ...]  # each takes the address at which other engines reach this one
    choices: tuple[Choice, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    is_pooling: bool = False


def configure_without_host(
    topology: Topology, platform: PlatformName, engine: Engine, model: Model, site: Site, arch: str = "x86_64"
) -> DeploymentConfig:
    """A config for a host that is not known, so with no CPU ids, device masks or check of what fits."""
    return with_tried_advice(
        lambda tried: _configure_without_host(tried, platform, engine, model, site, arch), topology
    )


def _configure_without_host(
    topology: Topology, platform: PlatformName, engine: Engine, model: Model, site: Site, arch: str
) -> DeploymentConfig:
    refuse_parallelism(topology, platform)
    notes = Notes()
    inputs = gather_inputs(topology, platform, engine, model, site, arch, notes)
    inputs = check_raw_connectors(inputs, notes)
    check_model(inputs, notes)
    check_parallel_sizes(inputs)
    config = _configure_roles(inputs, notes.copy())
    pools = sum(role.replicas * role.pool_bytes for role in config.roles.values())
    shm = topology.kubernetes.shm
    if pools and shm and shm < pools + LARGEST_QUEUE_BYTES and leans_to_nixl(inputs):
        return _configure_roles(replace(inputs, tmpfs_shortage="kubernetes.shm is too small for it"), notes)
    return config


def _configure_roles(inputs: PlanInputs, notes: Notes) -> DeploymentConfig:
    shapes = shapes_without_host(inputs)
    ports = [
        port
        for role, args in inputs.user.args.items()
        for port in [*event_ports(args).values()] * shapes[role].replicas
    ]
    if inputs.site.same_host and len(set(ports)) < len(ports):
        notes.warn(
            "engines of one pod would publish KV events on one port, and all but the first will stop: "
            "use `kubernetes.layout: split`"
        )
    connector = choose_connector(inputs, shapes, notes)
    inputs = guard_host_buffer(inputs, connector, notes)
    sizes = size_without_host(inputs, shapes, connector, notes)
    return configure(inputs, sizes, connector, {}, notes)


def check_before_boot(topology: Topology) -> None:
    """Refuses now what `up` would refuse later. With no plan at hand, few settings are known to agree."""
    refuse_parallelism(topology, topology.platform)
    for role, claims in read_user_settings(topology).claims.items():
        port = ENGINE_PORTS[role] if (topology.roles[role].replicas or 1) == 1 else None
        planned = {"host": LOOPBACK, "port": port, "device": topology.platform}
        refuse_conflicts(conflicts(claims, {**planned, **_DEVICE_ORDER}))


def configure(
    inputs: PlanInputs, sizes: Sizes, connector: KvConnector, cores: Mapping[Role, int], notes: Notes
) -> DeploymentConfig:
    """`cores`: the fewest that an engine of each role computes on, where that is known."""
    addresses = ("VLLM_HOST_IP", *inputs.platform.address_variables, *connector.address_variables)
    connector = connector.with_staging(sizes.staging_bytes)
    refuse_what_vllm_rejects(inputs)
    warn_of_doubts(inputs, addresses, notes)
    warn_of_unused_keys(inputs, connector, notes)
    roles = {}
    for role, shape in sizes.shapes.items():
        kv_cache, rank = sizes.kv_cache_bytes[role], sizes.footprints[role]
        staging = sizes.staging_bytes if role == "prefill" else 0
        if inputs.on_cpu:
            rank_bytes = rank.weights + rank.activations + sum(rank.headroom.values()) + kv_cache
        else:
            rank_bytes = kv_cache if connector.has_host_buffer else 0
        args = role_args(inputs, role, sizes, connector, cores.get(role), notes)
        ranks_bytes = shape.tensor_parallel * (WORKER_BYTES + rank_bytes + staging)
        stack = inputs.user.connectors.stack(role, shape.replicas)
        roles[role] = EngineConfig(
            role=role,
            replicas=shape.replicas,
            tensor_parallel=shape.tensor_parallel,
            kv_cache_bytes=kv_cache,
            memory_bytes=SERVICE_BYTES + ranks_bytes + stack.host_bytes,
            side_port_count=connector.side_port_count(shape.tensor_parallel),
            launcher=(inputs.engine.python, "-m", inputs.engine.server_module),
            args=args,
            step_tokens=step_tokens(inputs, args),
            env={**_cache_env(inputs, stack), **role_env(inputs, role, connector, addresses, notes)},
            connector=connector,
            has_pool=connector.keeps_pools and role == "prefill",
            staging_bytes=staging,
            stack=stack,
            claims=tuple(c for c in inputs.user.claims[role] if not _is_settled(c, inputs, sizes)),
        )
    return DeploymentConfig(
        platform=inputs.platform.name,
        served_model=inputs.user.served_model,
        dtype=sizes.dtype,
        max_model_len=sizes.max_model_len,
        block_size=max(needs.cache.block_size for needs in sizes.footprints.values()),
        connector=connector,
        roles=roles,
        address_variables=addresses,
        choices=tuple(dict.fromkeys(notes.choices)),
        assumptions=tuple(notes.assumptions),
        warnings=tuple(notes.warnings),
        is_pooling=inputs.is_pooling,
    )


def _is_settled(claim: Claim, inputs: PlanInputs, sizes: Sizes) -> bool:
    """Whether it agrees with a part of the plan that need not show in a command."""
    planned = {"dtype": sizes.dtype, "device": inputs.platform.name, **_DEVICE_ORDER}
    return claim.name in planned and claim.agrees_with(planned)


def _cache_env(inputs: PlanInputs, stack: Stack) -> dict[str, str]:
    tls = inputs.topology.transfer.ucx_tls
    return {"UCX_TLS": tls} if stack.caches and tls != "auto" else {}


def _words(flag: str, value: Any) -> list[str]:
    if value is None or value in ([], ()):  # vLLM refuses a list's flag with no value
        return []
    if isinstance(value, bool) and "." not in flag:
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(_text, value)]
    text = _text(value)
    # Apart from its flag, a value that starts with a dash would be read as another flag.
    return [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]


def _text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return str(value)
