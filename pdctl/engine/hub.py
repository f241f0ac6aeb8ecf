"""Models by name: a local folder, else the Hugging Face cache, else the hub.

`env` is the topology's `engine.env`, whose HF_* settings override this process's.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pdctl.engine import checkpoint
from pdctl.engine.hub_client import Listing, RateLimitError, Repository
from pdctl.engine.model import HUB_NAME, Model, Reference, Version
from pdctl.engine.model_config import guess_model, model_from_config, parse_config
from pdctl.engine.stamps import content_stamp, local_stamp
from pdctl.errors import BadInputError, PdctlError
from pdctl.units import format_size

_PLANNING_SECONDS = 5  # a guess will do
_SERVING_SECONDS = 20
# By each setting that takes a name on the hub. These are fetched last, so one marks a whole snapshot.
_LAST_FILES = {
    "tokenizer": ("tokenizer_config.json", "tokenizer.json", "tekken.json"),
    "hf-config-path": checkpoint.CONFIGS,
    "lora-modules": ("adapter_model.safetensors", "adapter_model.bin"),
    "speculative-config": checkpoint.CONFIGS,
}


def read_model(
    name: str, env: Mapping[str, str] = {}, revision: str | None = None, load_format: str = "auto"
) -> Model:
    """For planning. Where the model can't be had, a guess with `assumed` set."""
    try:
        if folder := _local_folder(name):
            return _read_local(name, folder)
        if not HUB_NAME.fullmatch(name):
            return guess_model(name)
        repository = Repository(name, env, revision)
        if snapshot := repository.cached().snapshot:
            model = _read_snapshot(name, snapshot)
            return model if checkpoint.has_format(snapshot, load_format) else replace(model, path=None)
    except OSError:
        return guess_model(name)
    try:
        listing = repository.listing(_PLANNING_SECONDS)
    except RateLimitError:  # the true figures are a short wait away
        raise
    except PdctlError:
        return guess_model(name)
    if isinstance(listing.config, PdctlError):  # a gated model still tells its size
        guess = replace(guess_model(name), version=Version(listing.commit))
        return replace(guess, parameters=listing.parameters or guess.parameters)
    return _listed_model(name, listing)


def read_draft(reference: Reference, env: Mapping[str, str] = {}) -> Model:
    """vLLM takes kinds of draft whose configs pdctl can't read, so none is refused."""
    try:
        return read_model(reference.name, env, reference.revision)
    except PdctlError:
        return guess_model(reference.name)


def read_version(reference: Reference, env: Mapping[str, str] = {}) -> Version:
    """What can't be found is left for vLLM to refuse, since a plugin may read it."""
    if stamp := stamp_of(reference.name):
        return Version(local_stamp=stamp)
    if reference.setting not in _LAST_FILES or not HUB_NAME.fullmatch(reference.name):
        return Version()
    repository = Repository(reference.name, env, reference.revision)
    if snapshot := repository.cached(_LAST_FILES[reference.setting]).snapshot:
        return Version(snapshot.name, snapshot=str(snapshot))
    try:
        return Version(repository.listing(_PLANNING_SECONDS).commit)
    except PdctlError:
        return Version()


def download_reference(reference: Reference, env: Mapping[str, str] = {}) -> None:
    repository, last = Repository(reference.name, env, reference.revision), _LAST_FILES[reference.setting]
    files = repository.listing(_SERVING_SECONDS).sizes
    weights = checkpoint.weight_files(files) if reference.setting == "speculative-config" else []
    first = [file for file in (*filter(checkpoint.is_small, files), *weights) if file not in last]
    for batch in filter(None, (first, [file for file in last if file in files])):
        repository.download(batch)


def stamp_of(name: str) -> str:
    """Empty unless it names a file or a folder."""
    return local_stamp(Path(os.path.expanduser(name)))  # noqa: PTH111


def resolve_model(
    name: str, env: Mapping[str, str] = {}, revision: str | None = None, load_format: str = "auto"
) -> Model:
    """The model's true shape, or an error. `path` is set if there is nothing to download."""
    repository = Repository(name, env, revision)
    return _on_disk(repository, load_format) or _on_hub(repository)[0]


def download_model(
    name: str, env: Mapping[str, str] = {}, revision: str | None = None, load_format: str = "auto"
) -> Model:
    repository = Repository(name, env, revision)
    if model := _on_disk(repository, load_format):
        return model
    sizes = checkpoint.wanted_files(_on_hub(repository)[1].sizes, load_format)
    weights = checkpoint.weight_files(sizes)
    _check_space(repository, {file: sizes[file] for file in weights})
    # Weights go last, so that a snapshot with all of them lacks nothing else.
    repository.download(checkpoint.small_files(sizes))
    repository.download(weights)
    cached = repository.cached()
    if not cached.snapshot or checkpoint.missing_weights(cached.snapshot):
        raise PdctlError(
            f"the weights of {name} in {cached.cache} are damaged or incomplete",
            "Delete the model's folder there, and try again.",
        )
    return _read_snapshot(name, cached.snapshot)


def _read_local(name: str, folder: Path) -> Model:
    stamp = local_stamp(folder)  # first, so that a change while we read shows later
    model, files = checkpoint.read_folder(name, folder), checkpoint.list_folder(folder)
    sampled = (checkpoint.config_file(name, files), *checkpoint.weight_files(files))
    content = content_stamp(folder / file for file in sampled) if model.path else ""
    return replace(model, version=Version(local_stamp=stamp, content=content))


def _read_snapshot(name: str, snapshot: Path) -> Model:
    return replace(checkpoint.read_folder(name, snapshot), version=Version(snapshot.name))


def _local_folder(name: str) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (and on a name that is too long)
        return Path(path).absolute()
    if name.lower().endswith(".gguf"):
        raise checkpoint.gguf_error(name)
    if os.path.isfile(path):  # noqa: PTH113
        raise BadInputError(f"the model {name} is a file", "Name the folder that holds config.json.")
    return None


def _on_disk(repository: Repository, load_format: str) -> Model | None:
    name = repository.name
    if folder := _local_folder(name):
        model = _read_local(name, folder)
        if not model.path:
            problem = checkpoint.missing_weights(folder)
            raise BadInputError(f"the model {name} is incomplete: {problem}", "Copy or fetch it again.")
        return model
    if not HUB_NAME.fullmatch(name):
        raise BadInputError(
            f"the model {name} is neither a folder nor a name on the hub",
            "Give a folder that exists, or a name such as HuggingFaceTB/SmolLM2-135M-Instruct.",
        )
    snapshot = repository.cached().snapshot
    if snapshot and checkpoint.is_complete(snapshot) and checkpoint.has_format(snapshot, load_format):
        return _read_snapshot(name, snapshot)
    return None


def _on_hub(repository: Repository) -> tuple[Model, Listing]:
    name, listing = repository.name, repository.listing(_SERVING_SECONDS)
    model = _listed_model(name, listing)
    if not checkpoint.weight_files(listing.sizes):
        if any(file.lower().endswith(".gguf") for file in listing.sizes):
            raise checkpoint.gguf_error(name)
        raise BadInputError(f"{name} has no safetensors or PyTorch weights", "Choose another copy of it.")
    return model, listing


def _listed_model(name: str, listing: Listing) -> Model:
    checkpoint.config_file(name, listing.sizes)  # refuses what has none
    if isinstance(listing.config, PdctlError):
        raise listing.config
    model = model_from_config(name, parse_config(name, listing.config))
    model = replace(model, version=Version(listing.commit))
    model = replace(model, is_pooling=model.is_pooling or checkpoint.has_pooling_step(listing.sizes))
    if model.quantized_bytes:
        size = sum(listing.sizes[file] for file in checkpoint.weight_files(listing.sizes))
        return replace(model, quantized_bytes=size or model.quantized_bytes)
    return replace(model, parameters=listing.parameters or model.parameters)


def _check_space(repository: Repository, sizes: Mapping[str, int]) -> None:
    cache, snapshot = repository.cached()
    needed = sum(size for file, size in sizes.items() if not (snapshot and (snapshot / file).exists()))
    free = shutil.disk_usage(next(filter(Path.exists, [cache, *cache.parents]))).free
    if needed > free:
        raise PdctlError(
            f"{repository.name} needs {format_size(needed)}; {cache} has {format_size(free)}",
            "Free some space, or set HF_HOME under engine.env to a larger disk.",
        )
