"""Sized in; a DeploymentConfig out."""

from dataclasses import replace

from pdctl.plan.command.adapters import with_spare_slot
from pdctl.plan.command.defaults import role_env, role_flags
from pdctl.plan.command.disk_cache import with_disk_cache
from pdctl.plan.command.fingerprint import fingerprint
from pdctl.plan.command.model_defaults import with_model_fixes
from pdctl.plan.command.ports import event_ports
from pdctl.plan.command.references import pinned
from pdctl.plan.command.result import DeploymentConfig, EngineConfig
from pdctl.plan.command.warnings import warn_of_settings
from pdctl.plan.inputs.owned import implied
from pdctl.plan.memory.result import WORKER_BYTES, Sized, service_bytes
from pdctl.plan.memory.steps import step_tokens
from pdctl.plan.notes import Notes
from pdctl.plan.placement.checks import review
from pdctl.topology.schema import Role


def configure(sized: Sized) -> DeploymentConfig:
    sized = with_disk_cache(sized, notes := sized.notes.copy())
    candidate, inputs = sized.candidate, sized.candidate.inputs
    if inputs.host:
        review(sized.placed, inputs.host, notes)
    elif inputs.site.same_host:
        _warn_of_event_ports(sized, notes)
    addresses = ("VLLM_HOST_IP", *inputs.platform.address_variables, *candidate.connector.address_variables)
    warn_of_settings(candidate, addresses, notes)
    roles = {role: _configure_role(sized, role, addresses, notes) for role in inputs.roles}
    settings = {role: each.settings for role, each in roles.items()}
    digest = fingerprint(sized, settings, inputs.site.adapter_epoch)
    # An epoch ends with the run, and blocks on disk must not. The connector keeps adapters apart by itself.
    identity = fingerprint(sized, settings, "") if candidate.connector.disk_cache else digest
    roles = {
        role: replace(
            each,
            settings=pinned(each.settings, inputs.model),
            connector=each.connector.with_identity(identity),
        )
        for role, each in roles.items()
    }
    return DeploymentConfig(sized, roles, addresses, digest, notes)


def _configure_role(sized: Sized, role: Role, addresses: tuple[str, ...], notes: Notes) -> EngineConfig:
    candidate, inputs, shape = sized.candidate, sized.candidate.inputs, sized.candidate.shapes[role]
    connector = candidate.connector.with_staging(sized.staging_bytes)
    kv_cache, needs = sized.kv_cache_bytes[role], sized.footprints[role]
    rank_bytes = WORKER_BYTES + (sized.staging_bytes if role == "prefill" else 0)
    if inputs.on_cpu:
        rank_bytes += needs.weights + needs.activations + sum(needs.headroom.values()) + kv_cache
    elif connector.has_host_buffer:
        rank_bytes += kv_cache
    settings = role_flags(sized, role, notes).with_env(role_env(candidate, role, addresses, notes))
    settings = with_spare_slot(with_model_fixes(settings, candidate, notes), inputs, role, notes)
    stack = inputs.user.connectors.stack(role, shape.replicas)
    settled = implied(inputs.platform.name, shape.data_parallel).with_flags({"dtype": candidate.dtype})
    return EngineConfig(
        role=role,
        shape=shape,
        kv_cache_bytes=kv_cache,
        memory_bytes=service_bytes(shape) + shape.engine_ranks * rank_bytes + stack.host_bytes,
        pool_bytes=sized.pool_bytes(role) if connector.keeps_pools and role == "prefill" else 0,
        launcher=(inputs.engine.python, "-m", inputs.engine.server_module),
        settings=settings,
        connector=connector,
        stack=stack,
        owned=tuple(
            each
            for each in inputs.user.owned[role]
            if each.may_agree and not (each.name in settled and each.agrees_with(settled))
        ),
        step_tokens=step_tokens(inputs, settings),
    )


def _warn_of_event_ports(sized: Sized, notes: Notes) -> None:
    ports = [
        port + rank
        for role, shape in sized.candidate.shapes.items()
        for port in [*event_ports(sized.candidate.settings[role]).values()] * shape.replicas
        for rank in range(shape.data_parallel)
    ]
    if len(set(ports)) < len(ports):
        notes.warn(
            "engines of one pod would publish KV events on one port, and all but the first will stop: "
            "use `kubernetes.layout: split`"
        )
