"""A topology, a host, an engine and a model in; a Plan out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.errors import BadInputError
from pdctl.host.machine import Host
from pdctl.plan.command.defaults import proxy_settings
from pdctl.plan.command.recipe import Recipe, RoleRecipe, write_recipe
from pdctl.plan.command.scheduling import step_tokens
from pdctl.plan.command.user_settings import OWNED_VARIABLES, device_fraction
from pdctl.plan.inputs import Inputs, gather_inputs
from pdctl.plan.memory.budgets import DEVICE_SHARE, device_shares, tmpfs_mount
from pdctl.plan.memory.sizes import check_parallel_sizes
from pdctl.plan.notes import Notes
from pdctl.plan.placement.checks import review, shared_cpus
from pdctl.plan.placement.layout import Seat, cpus_of
from pdctl.plan.placement.ports import Ports
from pdctl.plan.placement.search import Placement, place
from pdctl.plan.platforms import choose_platform
from pdctl.plan.platforms.cpu import SHARED_CORE_WAIT
from pdctl.plan.result import Instance, Plan, Proxy, Site
from pdctl.plan.surroundings import DEFAULT_TMPFS, Surroundings
from pdctl.topology.schema import Topology
from pdctl.units import format_cpu_list

MAX_RANKS = 1024


def make_plan(topology: Topology, host: Host, engine: Engine, model: Model, site: Site) -> Plan:
    _check_scale(topology, host)
    notes = Notes(assumptions=[*host.notes])
    platform, reason = choose_platform(topology, host, engine.build)
    notes.choose("platform", platform, reason)
    kv_dir = PurePosixPath(
        topology.transfer.tmpfs.path or DEFAULT_TMPFS, f"pdctl-{site.user_id}-{topology.name}"
    )
    where = Surroundings(
        kv_dir=str(kv_dir),
        connector_dir=site.connector_dir,
        host_buffer=site.host_buffer,
        inherited_env=site.inherited_env,
    )
    inputs = gather_inputs(topology, platform, engine, model, where, notes)
    check_parallel_sizes(inputs)
    placement = place(inputs, host, notes)
    seats, notes = placement.seats, placement.notes
    review(inputs, host, site, seats, notes)
    cores = {role: min(seat.threads for seat in seats if seat.role == role) for role in topology.roles}
    recipe = write_recipe(inputs, placement.sizes, placement.connector, cores, notes)
    ports = Ports(site, topology.proxy.port)
    recipes = _seat_recipes(inputs, host, seats, recipe, notes)
    instances = [_instance(inputs, host, seat, recipes[seat.name], ports, notes) for seat in seats]
    mounts = []
    if recipe.connector.keeps_pools:
        mounts.append(tmpfs_mount(inputs, host, seats, recipe.roles["prefill"].kv_cache_bytes))
    proxy = Proxy(
        topology.proxy.host, ports.proxy, _proxy_cpus(placement, site, notes), proxy_settings(topology)
    )
    return Plan(
        name=topology.name,
        model=topology.model,
        served_model=recipe.served_model,
        platform=platform,
        dtype=recipe.dtype,
        max_model_len=recipe.max_model_len,
        block_size=recipe.block_size,
        instances=tuple(instances),
        transfer=recipe.connector.transfer,
        mounts=tuple(mounts),
        proxy=proxy,
        choices=tuple(dict.fromkeys(notes.choices)),
        assumptions=tuple(notes.assumptions),
        warnings=tuple(notes.warnings),
        model_assumed=model.assumed,
        supervisor=topology.supervisor,
        lease_seconds=topology.transfer.lease_seconds,
        may_bind_memory=host.may_bind_memory,
    )


def _check_scale(topology: Topology, host: Host) -> None:
    if not host.cores:
        raise BadInputError("this machine has no CPU that pdctl may use", "See `pdctl detect`.")
    ranks = sum(spec.fewest_ranks for spec in topology.roles.values())
    if ranks > MAX_RANKS:
        raise BadInputError(f"the topology has {ranks:,} ranks", f"One host takes {MAX_RANKS:,} at most.")


def _seat_recipes(
    inputs: Inputs, host: Host, seats: Sequence[Seat], recipe: Recipe, notes: Notes
) -> dict[str, RoleRecipe]:
    """Each instance's recipe: its role's, with the flags and variables that keep it to its seat."""
    shared, shares = shared_cpus(host, seats), device_shares(inputs, seats)
    recipes = {}
    for seat in seats:
        role = recipe.roles[seat.role]
        args, env = dict(role.args), {**role.env, **inputs.platform.device_env(seat.devices)}
        if seat.teams:
            env["VLLM_CPU_OMP_THREADS_BIND"] = "|".join(map(format_cpu_list, seat.teams))
            if shared.intersection(seat.cpus) and SHARED_CORE_WAIT.name not in env:
                env[SHARED_CORE_WAIT.name] = SHARED_CORE_WAIT.value
                notes.choose(SHARED_CORE_WAIT.name, SHARED_CORE_WAIT.value, SHARED_CORE_WAIT.reason)
        elif shares[seat.name] < DEVICE_SHARE and not device_fraction(args):
            # vLLM refuses to start unless its share of the device is free, even with an explicit KV size.
            args["gpu-memory-utilization"] = f"{shares[seat.name]:.3f}"
        recipes[seat.name] = replace(role, args=args, env=env)
    return recipes


def _instance(
    inputs: Inputs, host: Host, seat: Seat, recipe: RoleRecipe, ports: Ports, notes: Notes
) -> Instance:
    port = ports.engine(seat.role)
    side_ports = ports.side(seat.role, recipe.connector, recipe.side_port_count)
    argv, env = recipe.command(port, side_ports)
    nodes = tuple(sorted({rank.memory_node for rank in seat.ranks}))
    binds_memory = host.has_numactl and host.may_bind_memory
    return Instance(
        name=seat.name,
        role=seat.role,
        cpus=seat.cpus,
        rank_cpus=seat.teams,
        service_cpus=seat.service_cpus,
        poll_cpus=seat.poll_cpus,
        memory_nodes=nodes,
        devices=seat.devices,
        port=port,
        side_ports=side_ports,
        argv=(
            *(("numactl", f"--membind={format_cpu_list(nodes)}") if binds_memory else ()),
            *(("taskset", "-c", format_cpu_list(seat.cpus)) if host.has_taskset else ()),
            *_unsetting(inputs, env, notes),
            *argv,
        ),
        env=env,
        tensor_parallel=recipe.tensor_parallel,
        kv_cache_bytes=recipe.kv_cache_bytes,
        binds_memory=binds_memory,
        rank_nodes=tuple(rank.memory_node for rank in seat.ranks),
        step_tokens=step_tokens(inputs, recipe.args),
    )


def _unsetting(inputs: Inputs, env: dict[str, str], notes: Notes) -> tuple[str, ...]:
    """A command that drops the variables of the user's shell that would override the plan."""
    kept = {*env, *inputs.platform.earlier_masks}
    names = [name for name in OWNED_VARIABLES if name in inputs.where.inherited_env and name not in kept]
    if names:
        notes.warn(f"the engines won't inherit {', '.join(names)}, which would defeat the plan")
    return ("env", *(word for name in names for word in ("-u", name))) if names else ()


def _proxy_cpus(placement: Placement, site: Site, notes: Notes) -> tuple[int, ...]:
    own = cpus_of(placement.proxy)
    if own and all(set(own).isdisjoint(cpus) for cpus in site.neighbour_cpus.values()):
        notes.choose("proxy", "on a core of its own", "every token passes through it")
        return own
    if service := sorted(cpu for seat in placement.seats for cpu in seat.service_cpus):
        notes.choose("proxy", "beside the API servers", "there is no core to spare")
        return tuple(service)
    notes.choose("proxy", "beside the engines", "there is no core to spare")
    return tuple(sorted({cpu for seat in placement.seats for cpu in seat.cpus}))
