"""The files that an engine reads beside its model, and the flags that hold all of them to one version."""

from collections.abc import Iterator, Mapping

from pdctl.engine.model import Model, Reference, Version
from pdctl.engine.settings import EngineSettings
from pdctl.plan.command import adapters
from pdctl.plan.inputs.speculation import draft_of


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
