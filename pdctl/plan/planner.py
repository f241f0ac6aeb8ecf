"""A topology, a host, an engine and a model in; a Plan out. Only this module loops over the stages."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.engine.model_config import guess_model
from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError, refuse_all
from pdctl.host.machine import Host
from pdctl.plan.advice import with_tried_advice
from pdctl.plan.candidates.connector import may_fall_back_to_nixl
from pdctl.plan.candidates.stage import list_candidates
from pdctl.plan.command.instances import plan_instances
from pdctl.plan.command.ports import ENGINE_PORTS
from pdctl.plan.command.result import DeploymentConfig
from pdctl.plan.command.roles import configure
from pdctl.plan.inputs.faults import engine_faults, setting_faults
from pdctl.plan.inputs.owned import OwnedSetting, conflicts, implied, owned_in
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.stage import read_inputs
from pdctl.plan.memory.result import DoesNotFitError, Sized
from pdctl.plan.memory.shortfall import prefill_pool_shortage
from pdctl.plan.memory.stage import size_memory
from pdctl.plan.outlook import with_forecast
from pdctl.plan.placement.result import Placed
from pdctl.plan.placement.stage import place
from pdctl.plan.platforms import choose_platform
from pdctl.plan.ratio import balanced
from pdctl.plan.result import LOOPBACK, Plan, Site
from pdctl.topology.schema import Role, Topology
from pdctl.topology.script_settings import adopt_script_settings

_T = TypeVar("_T")


def make_plan(topology: Topology, host: Host, engine: Engine, model: Model, site: Site) -> Plan:
    def plan(tried: Topology) -> Plan:
        sized = lay_out(read_inputs(tried, host, engine, model, site, host.arch))
        return with_forecast(plan_instances(configure(sized), host), sized)

    platform, _ = choose_platform(topology, host, engine.build)
    return _unless_faulty(plan, adopt_script_settings(topology, platform), engine, model, site)


def plan_roles(
    topology: Topology, engine: Engine, model: Model, site: Site, arch: str = "x86_64"
) -> DeploymentConfig:
    """For hosts that are not known, so with no CPU ids, device masks or check of what fits."""

    def plan(tried: Topology) -> DeploymentConfig:
        return configure(lay_out(read_inputs(tried, None, engine, model, site, arch)))

    return _unless_faulty(plan, adopt_script_settings(topology), engine, model, site)


def check_before_boot(topology: Topology, engine: Engine) -> None:
    """Refuses now what `up` would refuse later. With no plan at hand, few settings are known to agree."""
    faults = _faults(topology, engine, guess_model(topology.model))
    for owned, planned in _without_plan(topology, engine, LOOPBACK).values():
        faults += conflicts(owned, planned).values()
    refuse_all(faults)


def _unless_faulty(
    plan: Callable[[Topology], _T], topology: Topology, engine: Engine, model: Model, site: Site
) -> _T:
    """It plans in spite of faulty settings, to find what else there is to refuse."""
    faults = _faults(topology, engine, model)
    try:
        result = with_tried_advice(plan, topology)
    except BadInputError as error:
        faults.append(error)
        for owned, planned in _without_plan(topology, engine, site.listen_host).values():
            found = conflicts((each for each in owned if each.name in ("host", "port")), planned)
            listed = " ".join(each.message for each in faults)
            faults += (fault for given, fault in found.items() if given not in listed)
    refuse_all(faults)
    return result


def _faults(topology: Topology, engine: Engine, model: Model) -> list[BadInputError]:
    lacking = (fault for fault, is_certain in engine_faults(topology, engine, model) if is_certain)
    return [*setting_faults(topology, engine.capabilities), *lacking]


def _without_plan(
    topology: Topology, engine: Engine, host: str
) -> dict[Role, tuple[list[OwnedSetting], EngineSettings]]:
    """Each role's owned settings, and what any plan would have in their place."""
    found = {}
    for role, spec in topology.roles.items():
        port = (spec.port or ENGINE_PORTS[role]) if (spec.replicas or 1) == 1 else None
        planned = implied(topology.platform, spec.data_parallel or 1).with_flags({"host": host, "port": port})
        settings = topology.settings(role, engine.capabilities)
        found[role] = [*owned_in(settings.without(*settings.unreadable()), topology.model)], planned
    return found


def lay_out(inputs: Inputs) -> Sized:
    return balanced(_best(inputs), _best)


def _best(inputs: Inputs) -> Sized:
    """The first candidate that fits. Where the tmpfs is short of room, those over NIXL come before it."""
    try:
        sized = _first_fit(inputs)
    except DoesNotFitError as error:
        if other := _over_nixl(inputs, error.message):
            return other
        raise
    return _over_nixl(inputs, prefill_pool_shortage(sized)) or sized


def _over_nixl(inputs: Inputs, tmpfs_shortage: str | None) -> Sized | None:
    if tmpfs_shortage and inputs.on_cpu and may_fall_back_to_nixl(inputs):
        with suppress(BadInputError):
            return _first_fit(inputs, tmpfs_shortage)
    return None


def _first_fit(inputs: Inputs, tmpfs_shortage: str | None = None) -> Sized:
    misfits: list[tuple[Placed, DoesNotFitError]] = []
    for candidate in list_candidates(inputs, tmpfs_shortage):
        try:
            return size_memory(placed := place(candidate))
        except DoesNotFitError as error:
            misfits.append((placed, error))
        except BadInputError:
            if not misfits:  # only the first is the user's doing
                raise
    narrowest = [each for each in misfits if each[0].candidate.dtype == misfits[-1][0].candidate.dtype]
    if inputs.model.assumed:  # a guess is no ground for a refusal
        return size_memory(narrowest[0][0], overdraw=True)
    raise min((error for _, error in narrowest), key=lambda error: error.short_bytes)
