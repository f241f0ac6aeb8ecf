"""One digest of all that decides an engine's KV. Engines exchange KV only where theirs are equal."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from pdctl.engine.model import Model
from pdctl.engine.model_config import rope_follows_context
from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.engine.stamps import CONTENT_MARK, FINGERPRINT_ALIAS, digest
from pdctl.plan.command import adapters
from pdctl.plan.command.references import is_commit, revision_in, versions_in
from pdctl.plan.memory.result import Sized
from pdctl.plan.platforms.cpu import instruction_set
from pdctl.topology.schema import Role


def fingerprint(sized: Sized, settings: Mapping[Role, EngineSettings], epoch: str) -> str:
    """Adapters are left out, since each request carries the stamp of its own."""
    candidate, inputs = sized.candidate, sized.candidate.inputs
    model, engine, connector = inputs.model, inputs.engine, candidate.connector
    sizes = {role: (shape.tensor_parallel, shape.data_parallel) for role, shape in candidate.shapes.items()}
    return digest(
        model.version.stamp or model.name,
        {role: _of_role(sized, own) for role, own in settings.items()},
        candidate.dtype,
        (inputs.platform.name, inputs.host and inputs.on_cpu and instruction_set(inputs.host)),
        (engine.packages.get("vllm", engine.version), engine.build),
        (connector.name, connector.config.get("kv_connector"), connector.has_host_buffer, connector.stages),
        (connector.transfer.kv_dir, connector.transfer.ucx_tls),
        sizes if connector.fixes_parallel_sizes else None,
        epoch,
    )


def _of_role(sized: Sized, settings: EngineSettings) -> object:
    model = sized.candidate.inputs.model
    needs_context = (
        model.rope_follows_context
        or rope_follows_context(settings.get("hf-overrides"))
        or settings.get("hf-config-path")  # the planner has not read that config
    )
    versions = versions_in(settings, model)
    return (
        settings.kv_identity(),
        [version.stamp for reference, version in versions.items() if reference.setting != adapters.FLAG],
        sized.max_model_len if needs_context else None,
        settings.get("enable-prefix-caching") if model.has_state_layers else None,  # it sizes their blocks
    )


def fingerprint_alias(sized: Sized, whole: str) -> str:
    """The served name from which a proxy that runs alone learns the fingerprint.

    The commit and a folder's content stand apart, since each of two hosts may know only one of them.
    """
    candidate, own = sized.candidate, whole
    commit, content = candidate.inputs.model.version.commit, candidate.inputs.model.version.content
    if role := candidate.inputs.site.role:
        given = candidate.settings[role]
        if is_commit(revision := revision_in(given)):
            commit, given = str(revision), given.without("revision")
        own = _on_any_host(given, candidate.dtype)
    return FINGERPRINT_ALIAS + own + (commit and f"@{commit}") + (content and CONTENT_MARK + content)


def _on_any_host(given: EngineSettings, dtype: str) -> str:
    """Only what the topology says alike for both roles. Each host has its own defaults, folders and times."""
    facts = {
        name: PurePosixPath(meaning).name if isinstance(meaning, str) and "{" not in meaning else meaning
        for name, meaning in given.kv_identity().items()
        if SETTINGS[name].must_match and not SETTINGS[name].is_planned
    }
    if isinstance(adapters_by_modality := facts.get("default-mm-loras"), Mapping):
        facts["default-mm-loras"] = sorted(adapters_by_modality)
    return digest(facts, dtype)


def with_alias(settings: EngineSettings, alias: str) -> EngineSettings:
    """Last, since vLLM answers under the first name."""
    names = settings.flags["served-model-name"]
    names = names if isinstance(names, list | tuple) else [names]
    return settings.with_flags({"served-model-name": [*names, alias]})


def checkpoint_of(model: Model) -> str:
    return f"{model.name}@{model.version.stamp[:12]}" if model.version.stamp else model.name
