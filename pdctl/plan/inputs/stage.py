"""A topology, an engine, a model and a site in; Inputs out."""

from dataclasses import replace

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.engine.versions import check_version
from pdctl.errors import BadInputError, refuse_all
from pdctl.host.machine import Host
from pdctl.plan.inputs.adapter_slots import check_slots
from pdctl.plan.inputs.faults import engine_faults
from pdctl.plan.inputs.model_checks import check_context, check_model
from pdctl.plan.inputs.model_sizes import check_parallel_sizes
from pdctl.plan.inputs.one_role import local_roles
from pdctl.plan.inputs.raw_checks import check_raw_connectors
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.speculation_settings import with_speculation
from pdctl.plan.inputs.user_settings import read_user_settings
from pdctl.plan.notes import Notes
from pdctl.plan.platforms import PLATFORMS, choose_platform
from pdctl.plan.result import Site
from pdctl.topology.schema import Topology

MAX_RANKS = 1024


def read_inputs(
    topology: Topology, host: Host | None, engine: Engine, model: Model, site: Site, arch: str
) -> Inputs:
    notes = Notes(assumptions=[*host.notes] if host else [])
    platform, reason = choose_platform(topology, host, engine.build)
    notes.choose("platform", platform, reason)
    if too_new := check_version(engine.version):
        notes.warn(too_new)
    if not engine.packages:
        notes.assume(f"no engine was inspected, so the flags are those of vLLM {engine.version}")
    if engine.build not in (platform, None):
        notes.warn(
            f"the installed vLLM is a {engine.build} build, which can't run on {platform}: "
            f"run `pdctl install --platform {platform}`"
        )
    if model.assumed:
        notes.assume(
            f"the config of {model.name} could not be read, so its sizes are a guess "
            f"({model.parameters / 1e9:.2g} billion parameters)"
        )
    for fault, is_certain in engine_faults(topology, engine, model):
        if not is_certain:
            notes.warn(
                f"{fault.message}, unless a plugin or another release adds it. {fault.fix.rstrip('.')}"
            )
    user, roles = read_user_settings(topology, engine, model, notes), local_roles(topology, site, notes)
    inputs = Inputs(topology, roles, user, PLATFORMS[platform], engine, model, site, host, arch, notes)
    inputs = replace(inputs, user=replace(user, settings=with_speculation(inputs)))
    checks = (_check_scale, check_raw_connectors, check_model, check_parallel_sizes, check_context)
    errors = []
    for check in (*checks, check_slots, _check_agreement, _check_allocator):
        try:
            check(inputs)
        except BadInputError as error:
            errors.append(error)
    refuse_all(errors)
    return inputs


def _check_scale(inputs: Inputs) -> None:
    if inputs.host and not inputs.host.cores:
        raise BadInputError("this machine has no CPU that pdctl may use", "See `pdctl detect`.")
    if inputs.host and (ranks := sum(spec.fewest_ranks for spec in inputs.roles.values())) > MAX_RANKS:
        raise BadInputError(f"the topology has {ranks:,} ranks", f"One host takes {MAX_RANKS:,} at most.")


def _check_agreement(inputs: Inputs) -> None:
    """What two hosts must agree on can't be left to each one's hardware."""
    unset = " and ".join(f"`{flag}`" for flag in ("dtype", "max-model-len") if not inputs.user.common(flag))
    if inputs.site.role and unset:
        raise BadInputError(
            f"each host would choose {unset} for itself, and the roles must agree",
            f"Set {unset} under engine.args.",
        )


def _check_allocator(inputs: Inputs) -> None:
    for role, settings in inputs.user.settings.items():
        has_connector = role != "unified" or inputs.user.connectors.stacks[role].caches
        whole = settings.with_env({**inputs.site.inherited_env, **settings.env})
        if inputs.platform.name == "cuda" and has_connector and whole.breaks_connectors():
            raise BadInputError(
                "vLLM takes no KV connector with expandable_segments in PYTORCH_CUDA_ALLOC_CONF",
                f"Remove it from {role}.env, engine.env or your shell, wherever it is set.",
            )
