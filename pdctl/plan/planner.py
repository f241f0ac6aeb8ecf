"""A topology, a host, an engine and a model in; a Plan out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.advice import with_tried_advice
from pdctl.plan.command.config import DeploymentConfig, EngineConfig, configure
from pdctl.plan.command.defaults import proxy_settings
from pdctl.plan.command.owned import OWNED_VARIABLES, refuse_conflicts
from pdctl.plan.command.parallelism import refuse_parallelism
from pdctl.plan.command.shared_cache import can_share, share_if_free
from pdctl.plan.command.user_settings import device_fraction
from pdctl.plan.connectors.raw import check_raw_connectors, warn_of_unused_buffer
from pdctl.plan.inputs import PlanInputs, gather_inputs
from pdctl.plan.lending import Lending, plan_lending
from pdctl.plan.memory.budgets import DEVICE_SHARE, device_shares, tmpfs_mount
from pdctl.plan.memory.shortfall import tmpfs_shortage
from pdctl.plan.memory.sizes import check_parallel_sizes
from pdctl.plan.model_checks import check_model
from pdctl.plan.notes import Notes, count
from pdctl.plan.one_role import keep_to_role
from pdctl.plan.placement.checks import review, shared_cpus
from pdctl.plan.placement.layout import Placement, cpus_of
from pdctl.plan.placement.ports import Ports, with_own_event_ports
from pdctl.plan.placement.search import Layout, place
from pdctl.plan.platforms import choose_platform
from pdctl.plan.platforms.cpu import SHARED_CORE_WAIT
from pdctl.plan.result import DEFAULT_TMPFS, Instance, Plan, Proxy, Site
from pdctl.topology.schema import Topology
from pdctl.topology.script_settings import adopt_script_settings
from pdctl.units import format_cpu_list

MAX_RANKS = 1024


def make_plan(topology: Topology, host: Host, engine: Engine, model: Model, site: Site) -> Plan:
    topology = adopt_script_settings(topology, choose_platform(topology, host, engine.build)[0])
    return with_tried_advice(lambda tried: _make_plan(tried, host, engine, model, site), topology)


def _make_plan(topology: Topology, host: Host, engine: Engine, model: Model, site: Site) -> Plan:
    _check_scale(topology, host)
    notes = Notes(assumptions=[*host.notes])
    platform, reason = choose_platform(topology, host, engine.build)
    notes.choose("platform", platform, reason)
    refuse_parallelism(topology, platform)
    kv_dir = PurePosixPath(
        topology.transfer.tmpfs.path or DEFAULT_TMPFS, f"pdctl-{site.user_id}-{topology.name}"
    )
    site = replace(site, kv_dir=site.kv_dir or str(kv_dir))
    inputs = gather_inputs(topology, platform, engine, model, site, host.arch, notes)
    inputs = check_raw_connectors(inputs, notes)
    check_model(inputs, notes)
    check_parallel_sizes(inputs)
    layout = place(keep_to_role(inputs, notes), host, notes)
    inputs, placements, notes = layout.inputs, layout.placements, layout.notes
    review(inputs, host, placements, notes)
    cores = {
        role: min(placement.threads for placement in placements if placement.role == role)
        for role in inputs.topology.roles
    }
    config = configure(inputs, layout.sizes, layout.connector, cores, notes)
    warn_of_unused_buffer(inputs, layout.connector, notes)
    if can_share(config):
        config = share_if_free(config, _decode_pools_shortage(layout, host, config), notes)
    ports = Ports(site, topology.proxy.port)
    configs = _engine_configs(inputs, host, placements, config, notes)
    lending = plan_lending(inputs, host, placements, configs, notes)
    instances = [_instance(inputs, host, each, lending[each.name], ports, notes) for each in placements]
    refuse_conflicts(each for i in instances for each in configs[i.name].conflicts(i.port, i.side_ports))
    pool_bytes = sum(role.replicas * role.pool_bytes for role in config.roles.values())
    proxy = Proxy(
        topology.proxy.host, ports.proxy, _proxy_cpus(layout, site, notes), proxy_settings(topology)
    )
    return Plan(
        name=topology.name,
        model=topology.model,
        served_model=config.served_model,
        platform=platform,
        dtype=config.dtype,
        max_model_len=config.max_model_len,
        block_size=config.block_size,
        instances=tuple(instances),
        transfer=config.connector.transfer,
        mounts=(tmpfs_mount(inputs, host, pool_bytes),) if pool_bytes else (),
        proxy=proxy,
        choices=tuple(dict.fromkeys(notes.choices)),
        assumptions=tuple(notes.assumptions),
        warnings=tuple(notes.warnings),
        model_assumed=model.assumed,
        supervisor=topology.supervisor,
        lease_seconds=inputs.topology.transfer.lease_seconds,
        may_bind_memory=host.may_bind_memory,
        is_pooling=config.is_pooling,
    )


def _check_scale(topology: Topology, host: Host) -> None:
    if not host.cores:
        raise BadInputError("this machine has no CPU that pdctl may use", "See `pdctl detect`.")
    ranks = sum(spec.fewest_ranks for spec in topology.roles.values())
    if ranks > MAX_RANKS:
        raise BadInputError(f"the topology has {ranks:,} ranks", f"One host takes {MAX_RANKS:,} at most.")


def _decode_pools_shortage(layout: Layout, host: Host, config: DeploymentConfig) -> str | None:
    decode = replace(config.roles["decode"], has_pool=True)
    mount = tmpfs_mount(layout.inputs, host, decode.replicas * decode.pool_bytes)
    # A mount of pdctl's own is sized to fit.
    return (
        tmpfs_shortage(layout.inputs, layout.budgets, layout.sizes, mount.size_bytes)
        if mount.exists
        else None
    )


def _engine_configs(
    inputs: PlanInputs, host: Host, placements: Sequence[Placement], config: DeploymentConfig, notes: Notes
) -> dict[str, EngineConfig]:
    """Each instance's config: its role's, with the flags and variables that keep it to its placement."""
    shared, shares = shared_cpus(host, placements), device_shares(inputs, placements)
    configs = {}
    for placement in placements:
        role = config.roles[placement.role]
        args, env = dict(role.args), {**role.env, **inputs.platform.device_env(placement.devices)}
        if placement.rank_cpus:
            env["VLLM_CPU_OMP_THREADS_BIND"] = "|".join(map(format_cpu_list, placement.rank_cpus))
            _leave_threads_to_vllm(env, placement, notes)
            if shared.intersection(placement.cpus) and SHARED_CORE_WAIT.name not in env:
                env[SHARED_CORE_WAIT.name] = SHARED_CORE_WAIT.value
                notes.choose(SHARED_CORE_WAIT.name, SHARED_CORE_WAIT.value, SHARED_CORE_WAIT.reason)
        elif shares[placement.name] < DEVICE_SHARE and not device_fraction(args):
            # vLLM refuses to start unless its share of the device is free, even with an explicit KV size.
            args["gpu-memory-utilization"] = f"{shares[placement.name]:.3f}"
        configs[placement.name] = replace(role, args=args, env=env)
    return configs


def _leave_threads_to_vllm(env: dict[str, str], placement: Placement, notes: Notes) -> None:
    """vLLM gives each worker a thread for each CPU that it is bound to, whatever the variable says."""
    threads = len(placement.rank_cpus[0])
    if env.get("OMP_NUM_THREADS", str(threads)) != str(threads):
        notes.warn(
            f"OMP_NUM_THREADS={env.pop('OMP_NUM_THREADS')} is left out, since each {placement.role} rank has "
            f"{count(threads, 'thread')}, one for each of its cores: set the role's `cpus` to change that"
        )


def _instance(
    inputs: PlanInputs, host: Host, placement: Placement, lending: Lending, ports: Ports, notes: Notes
) -> Instance:
    config = lending.config
    port = ports.engine(placement.role)
    side_ports = ports.side(placement.role, config.connector, config.side_port_count)
    args, event_ports = with_own_event_ports(config.args, placement.name, ports, notes)
    argv, env = replace(config, args=args, claims=()).command(port, side_ports)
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
        argv=(
            *(("numactl", f"--membind={format_cpu_list(nodes)}") if binds_memory else ()),
            *(("taskset", "-c", format_cpu_list(placement.cpus)) if host.has_taskset else ()),
            *_unsetting(inputs, env, notes),
            *argv,
        ),
        env=env,
        tensor_parallel=config.tensor_parallel,
        kv_cache_bytes=config.kv_cache_bytes,
        binds_memory=binds_memory,
        rank_nodes=tuple(rank.memory_node for rank in placement.ranks),
        rank_poll_cpus=tuple(core.cpus[0] for core in placement.poll_cores),
        step_tokens=config.step_tokens,
        has_pool=config.has_pool,
        host=inputs.site.listen_host,
        borrow_cpus=lending.borrow_cpus,
        sibling_cpus=lending.sibling_cpus,
        lender=lending.lender,
    )


def _unsetting(inputs: PlanInputs, env: dict[str, str], notes: Notes) -> tuple[str, ...]:
    """A command that drops the variables of the user's shell that would override the plan."""
    kept = {*env, *inputs.platform.earlier_masks}
    names = [name for name in OWNED_VARIABLES if name in inputs.site.inherited_env and name not in kept]
    if names:
        notes.warn(f"the engines won't inherit {', '.join(names)}, which would defeat the plan")
    return ("env", *(word for name in names for word in ("-u", name))) if names else ()


def _proxy_cpus(layout: Layout, site: Site, notes: Notes) -> tuple[int, ...]:
    own = cpus_of(layout.proxy)
    if site.role:  # it runs wherever the user starts it
        return own
    if own and all(set(own).isdisjoint(cpus) for cpus in site.neighbour_cpus.values()):
        notes.choose("proxy", "on a core of its own", "every token passes through it")
        return own
    if service := sorted(cpu for placement in layout.placements for cpu in placement.service_cpus):
        notes.choose("proxy", "beside the API servers", "there is no core to spare")
        return tuple(service)
    notes.choose("proxy", "beside the engines", "there is no core to spare")
    return tuple(sorted({cpu for placement in layout.placements for cpu in placement.cpus}))
