"""The files that an engine reads beside its model, and the flags that hold all of them to one version."""

import re
from collections.abc import Iterator, Mapping

from pdctl.engine.model import HUB_NAME, Model, Reference, Version
from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.plan.command import adapters
from pdctl.plan.inputs.speculation import draft_of, drafts_itself

_DRAFT = "speculative-config"


def revision_in(settings: EngineSettings, flag: str = "revision") -> str | None:
    return None if (revision := settings.written(flag)) in (None, False, "") else str(revision)


def references_in(settings: EngineSettings, model: str) -> Iterator[Reference]:
    """vLLM takes the model's `revision` for a tokenizer and a config that it finds elsewhere, too."""
    revision, tokenizer_revision = revision_in(settings), revision_in(settings, "tokenizer-revision")
    if (tokenizer := settings.get("tokenizer")) or tokenizer_revision:
        yield Reference("tokenizer", str(tokenizer or model), tokenizer_revision or revision)
    for flag in ("hf-config-path", "chat-template"):
        if name := settings.get(flag):
            yield Reference(flag, str(name), revision)
    if isinstance(by_modality := settings.get("default-mm-loras"), Mapping):
        yield from (Reference("default-mm-loras", str(path)) for path in by_modality.values())
    if draft := draft_of(settings, model):
        yield draft
    yield from (
        Reference(adapters.FLAG, each.path) for each in adapters.named_adapters(settings) if each.path
    )


def versions_in(settings: EngineSettings, model: Model) -> dict[Reference, Version]:
    return {each: model.references.get(each, Version()) for each in references_in(settings, model.name)}


def adapter_stamps(settings: EngineSettings, model: Model) -> dict[str, str]:
    return {
        each.name: model.references.get(Reference(adapters.FLAG, each.path), Version()).stamp
        for each in adapters.named_adapters(settings)
    }


def pinned(settings: EngineSettings, model: Model) -> EngineSettings:
    """vLLM resolves a name on the hub at each start, so engines that start apart could get two versions."""
    if model.version.commit and revision_in(settings, "code-revision"):  # a folder has only its own code
        settings = settings.with_flags({"model": model.name})
    versions = versions_in(settings, model)
    if settings.flags["model"] == model.name and (commit := _commit_to_pin(model, versions)):
        settings = settings.with_flags({"revision": commit})
        if drafts_itself(settings, model.name):
            settings = _with_draft_revision(settings, commit)
    for (setting, name, revision), version in versions.items():
        if setting == "tokenizer" and _is_on_hub(name, version):
            own = version.commit or revision or "main"  # else it would take the model's commit
            settings = settings.with_flags({"tokenizer": name, "tokenizer-revision": own})
        elif setting == _DRAFT and version.commit:
            settings = _with_draft_revision(settings, version.commit)
        elif setting == "hf-config-path" and version.snapshot:
            settings = settings.with_flags({setting: version.snapshot})
        elif setting == adapters.FLAG and version.snapshot:
            settings = adapters.with_path(settings, name, version.snapshot)
    return settings


def unpinned(settings: EngineSettings, model: Model) -> Iterator[str]:
    """A warning for each name in pinned settings that vLLM would still resolve for itself."""
    risk = "so engines that start before and after a push to it would differ"
    is_by_name = settings.flags["model"] == model.name and _is_on_hub(model.name, model.version)
    if is_by_name and not is_commit(revision_in(settings)):
        cause = (
            "`hf-config-path` on the hub shares its revision" if model.version.commit else "the hub gave none"
        )
        fix = "make that a folder" if model.version.commit else "set `revision` to a commit"
        yield f"{model.name} is not pinned to a commit, since {cause}, {risk}: {fix}"
    for (setting, name, revision), version in versions_in(settings, model).items():
        if setting != "chat-template" and _is_on_hub(name, version) and not is_commit(revision):
            fix = "set its revision to a commit" if setting in ("tokenizer", _DRAFT) else "name a folder"
            yield f"{name} in `{setting}` is not pinned to a commit, {risk}: {fix}"


def _commit_to_pin(model: Model, versions: Mapping[Reference, Version]) -> str | None:
    """None where vLLM would look for that commit in the repository of `hf-config-path` too."""
    for (setting, name, _), version in versions.items():
        if setting == "hf-config-path" and name != model.name and _is_on_hub(name, version):
            return model.version.commit if version.snapshot else None
    return model.version.commit


def _with_draft_revision(settings: EngineSettings, commit: str) -> EngineSettings:
    config = {**settings.get(_DRAFT), "revision": commit}
    return settings.without(*SETTINGS[_DRAFT].parts).with_flags({_DRAFT: config})


def _is_on_hub(name: str, version: Version) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not version.local_stamp


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))
