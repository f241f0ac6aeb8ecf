"""A DeploymentConfig and its host in; the Plan out, with each engine on its own cores and ports."""

from collections import ChainMap
from dataclasses import replace

from pdctl.engine.settings import EngineSettings
from pdctl.errors import refuse_all
from pdctl.host.machine import Host
from pdctl.plan.candidates.cores import cpus_of
from pdctl.plan.command.fingerprint import checkpoint_of
from pdctl.plan.command.lending import Lending, plan_lending
from pdctl.plan.command.ports import Ports, with_own_event_ports
from pdctl.plan.command.proxy import proxy_settings
from pdctl.plan.command.references import adapter_stamps
from pdctl.plan.command.result import DeploymentConfig, EngineConfig
from pdctl.plan.command.spare import plan_spares
from pdctl.plan.command.warnings import warn_of_unused_buffer
from pdctl.plan.inputs.adapter_slots import adapter_limit
from pdctl.plan.inputs.owned import OWNED, conflicts
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.budgets import tmpfs_mount
from pdctl.plan.memory.shortfall import decode_pool_shortage
from pdctl.plan.notes import Notes, count
from pdctl.plan.placement.result import DEVICE_SHARE, Placed, Placement
from pdctl.plan.platforms.cpu import SHARED_CORE_WAIT
from pdctl.plan.result import Instance, Plan, Proxy
from pdctl.units import format_cpu_list

PRIVATE_COST = "prefill computes earlier answers again"


def plan_instances(config: DeploymentConfig, host: Host) -> Plan:
    sized, placed, notes = config.sized, config.sized.placed, config.notes.copy()
    inputs, topology = sized.candidate.inputs, sized.candidate.inputs.topology
    warn_of_unused_buffer(inputs, config.connector, notes)
    config = _share_if_free(config, host, notes)
    shared = placed.shared_cpus
    configs = {
        each.name: _bound(config.roles[each.role], placed, each, shared, notes) for each in placed.placements
    }
    lending, ports = plan_lending(placed, host, configs, notes), Ports(inputs.site, topology, config.roles)
    instances = [
        _instance(inputs, host, each, lending[each.name], config.fingerprint, ports, notes)
        for each in placed.placements
    ]
    refuse_all(ChainMap(*(conflicts(config.roles[i.role].owned, i.settings) for i in instances)).values())
    pool_bytes = sum(role.shape.replicas * role.pool_bytes for role in config.roles.values())
    proxy = Proxy(topology.proxy.host, ports.proxy, _proxy_cpus(placed, notes), proxy_settings(config))
    spares = plan_spares(inputs, [(each, config.roles[each.role].shape) for each in instances], notes)
    names = inputs.user.common("served-model-name") or topology.model
    return Plan(
        name=topology.name,
        model=topology.model,
        served_model=str(names[0] if isinstance(names, list | tuple) else names),
        platform=config.platform,
        dtype=sized.candidate.dtype,
        max_model_len=sized.max_model_len,
        block_size=max(needs.cache.block_size for needs in sized.footprints.values()),
        instances=tuple(instances),
        transfer=config.connector.transfer,
        mounts=(tmpfs_mount(inputs, host, pool_bytes),) if pool_bytes else (),
        proxy=proxy,
        choices=tuple(dict.fromkeys(notes.choices)),
        assumptions=tuple(notes.assumptions),
        warnings=tuple(notes.warnings),
        model_assumed=inputs.model.assumed,
        supervisor=topology.supervisor,
        lease_seconds=inputs.lease_seconds,
        token_gap=topology.lending.token_gap,
        may_bind_memory=host.may_bind_memory,
        is_pooling=inputs.is_pooling,
        unpinned=config.unpinned,
        fingerprint_alias=config.fingerprint_alias,
        disk_cache=config.connector.disk_cache,
        spares=spares,
    )


def _share_if_free(config: DeploymentConfig, host: Host, notes: Notes) -> DeploymentConfig:
    """Puts decode's cache on the tmpfs, where other engines can read it. No cache shrinks to make room."""
    subject = "decode's prefix cache"
    if not config.can_share_decode_cache:
        return config
    if shortage := decode_pool_shortage(config.sized, host):
        notes.choose(subject, "private", f"{PRIVATE_COST}, since {shortage}")
        return config
    notes.choose(subject, "shared", "prefill loads earlier answers from it, and does not compute them again")
    return config.with_shared_decode_cache()


def _bound(
    role: EngineConfig, placed: Placed, engine: Placement, shared: set[int], notes: Notes
) -> EngineConfig:
    """With the flags and variables that keep one engine to its placement."""
    settings = role.settings.with_env(placed.candidate.inputs.platform.device_env(engine.devices))
    if engine.rank_cpus:
        settings = settings.with_env(
            {"VLLM_CPU_OMP_THREADS_BIND": "|".join(map(format_cpu_list, engine.rank_cpus))}
        )
        settings = _leave_threads_to_vllm(settings, engine, notes)
        if shared.intersection(engine.cpus) and SHARED_CORE_WAIT.name not in settings:
            settings = settings.with_env({SHARED_CORE_WAIT.name: SHARED_CORE_WAIT.value})
            notes.choose(SHARED_CORE_WAIT.name, SHARED_CORE_WAIT.value, SHARED_CORE_WAIT.reason)
    elif (share := placed.device_share(engine)) < DEVICE_SHARE and not settings.get("gpu-memory-utilization"):
        # vLLM refuses to start unless its share of the device is free, even with an explicit KV size.
        settings = settings.with_flags({"gpu-memory-utilization": f"{share:.3f}"})
    return replace(role, settings=settings)


def _leave_threads_to_vllm(settings: EngineSettings, engine: Placement, notes: Notes) -> EngineSettings:
    """vLLM gives each worker a thread for each CPU that it is bound to, whatever the variable says."""
    threads = len(engine.rank_cpus[0])
    if (given := settings.env.get("OMP_NUM_THREADS", str(threads))) == str(threads):
        return settings
    notes.warn(
        f"OMP_NUM_THREADS={given} is left out, since each {engine.role} rank has "
        f"{count(threads, 'thread')}, one for each of its cores: set the role's `cpus` to change that"
    )
    return settings.without("OMP_NUM_THREADS")


def _instance(
    inputs: Inputs,
    host: Host,
    placement: Placement,
    lending: Lending,
    fingerprint: str,
    ports: Ports,
    notes: Notes,
) -> Instance:
    config = lending.config
    port = ports.engine(placement.role)
    side_ports = ports.side(placement.role, config.connector, config.side_port_count)
    settings, event_ports = with_own_event_ports(config.settings, placement.name, ports, notes)
    settings = replace(config, settings=settings).on_ports(port, side_ports)
    nodes = tuple(sorted({rank.memory_node for rank in placement.ranks}))
    binds_memory = host.has_numactl and host.may_bind_memory
    return Instance(
        name=placement.name,
        role=placement.role,
        cpus=placement.cpus,
        rank_cpus=placement.rank_cpus,
        service_cpus=placement.service_cpus,
        poll_cpus=cpus_of(placement.poll_cores),
        memory_nodes=nodes,
        devices=placement.devices,
        port=port,
        side_ports=(*side_ports, *event_ports),
        launcher=(
            *(("numactl", f"--membind={format_cpu_list(nodes)}") if binds_memory else ()),
            *(("taskset", "-c", format_cpu_list(placement.cpus)) if host.has_taskset else ()),
            *_unsetting(inputs, settings, notes),
            *config.launcher,
        ),
        settings=settings,
        tensor_parallel=config.shape.tensor_parallel,
        data_parallel=config.shape.data_parallel,
        kv_cache_bytes=config.kv_cache_bytes,
        binds_memory=binds_memory,
        rank_nodes=tuple(rank.memory_node for rank in placement.ranks),
        rank_poll_cpus=tuple(core.cpus[0] for core in placement.poll_cores),
        step_tokens=config.step_tokens,
        has_pool=bool(config.pool_bytes),
        host=inputs.site.listen_host,
        borrow_cpus=lending.borrow_cpus,
        sibling_cpus=lending.sibling_cpus,
        lender=lending.lender,
        fingerprint=fingerprint,
        checkpoint=checkpoint_of(inputs.model),
        adapter_stamps=adapter_stamps(inputs.user.settings[placement.role], inputs.model),
        adapter_limit=adapter_limit(inputs, placement.role),
    )


def _unsetting(inputs: Inputs, settings: EngineSettings, notes: Notes) -> tuple[str, ...]:
    """A command that drops the variables of the user's shell that would override the plan."""
    kept = {*settings.env, *inputs.platform.earlier_masks}
    names = [
        name for name in OWNED if name.isupper() and name in inputs.site.inherited_env and name not in kept
    ]
    if names:
        notes.warn(f"the engines won't inherit {', '.join(names)}, which would defeat the plan")
    return ("env", *(word for name in names for word in ("-u", name))) if names else ()


def _proxy_cpus(placed: Placed, notes: Notes) -> tuple[int, ...]:
    own, site = cpus_of(placed.proxy), placed.candidate.inputs.site
    if site.role:  # it runs wherever the user starts it
        return own
    if own and all(set(own).isdisjoint(cpus) for cpus in site.neighbour_cpus.values()):
        notes.choose("proxy", "on a core of its own", "every token passes through it")
        return own
    if service := sorted(cpu for placement in placed.placements for cpu in placement.service_cpus):
        notes.choose("proxy", "beside the API servers", "there is no core to spare")
        return tuple(service)
    notes.choose("proxy", "beside the engines", "there is no core to spare")
    return tuple(sorted({cpu for placement in placed.placements for cpu in placement.cpus}))
