"""One digest of all that decides an engine's KV. Pools, leases and indexes carry it.

The plan's `kv_identity` says what was meant to run. The rest is what this engine has in fact loaded, so that
engines stay apart even if files changed after the plan was made. It leaves out what the roles may differ in:
the sizes of caches and steps, data parallelism, compilation, and the model's served names.
"""

import hashlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .groups import Group, Kind

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_LARGEST_HASHED = 2**20  # as in the plan's stamp, which must change whenever this one does


def engine_facts(config: Any, groups: Sequence[Group], kv_caches: Mapping[str, Any]) -> list[object]:
    """All but the weights, from a worker whose cache is allocated."""
    model, modules = config.model_config, config.compilation_config.static_forward_context
    return [
        (model.architecture, model.quantization, str(model.dtype), _plain(model.hf_config.to_dict())),
        _uses_long_rope(model),
        (config.cache_config.cache_dtype, config.parallel_config.tensor_parallel_size),
        [_kernel(modules[name]) for name in sorted(kv_caches) if name in modules],
        [(str(cache.dtype), cache.shape[1:], cache.stride()[1:]) for _, cache in sorted(kv_caches.items())],
        [(group.kind.value, group.window, group.contents) for group in groups],
        # A state's block size is the context length unless it is cached, and says nothing about its bytes.
        [group.block_size for group in groups if group.kind is not Kind.STATE],
    ]


def weights_stamp(model: Any, loaded_since: float) -> object:
    """vLLM makes a connector only after it has loaded the weights, so they must not have changed since."""
    source = Path(getattr(model, "model_weights", None) or model.model)  # the first: in an object store
    if not source.exists():
        commit = getattr(model.revision, "resolved", None) or getattr(model.hf_config, "_commit_hash", None)
        return str(source), commit or model.revision
    listed = sorted(source.iterdir()) if source.is_dir() else [source]
    files = [path for path in listed if path.suffix in _WEIGHT_SUFFIXES and path.is_file()]
    stamps = [_file_stamp(path) for path in files]
    links = [path for path in (*source.parents, source, *files) if path.is_symlink()]
    changes = [path.stat().st_ctime for path in files] + [path.lstat().st_ctime for path in links]
    if any(loaded_since < changed <= time.time() for changed in changes):
        raise RuntimeError(f"The weights in {source} changed while this engine loaded them. Start it again.")
    return stamps


def process_start() -> float:
    """When `logging` was imported. Some sandboxes give every process the time of their boot in /proc."""
    record = logging.makeLogRecord({})
    return record.created - record.relativeCreated / 1000


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _file_stamp(path: Path) -> object:
    """Reading it all would take minutes. Samples tell fine-tunes apart where copies were given one date."""
    status, target, content = path.stat(), path.resolve(), hashlib.sha256()
    if status.st_size <= _LARGEST_HASHED:
        return path.name, hashlib.sha256(path.read_bytes()).hexdigest()
    with path.open("rb") as file:
        for offset in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
            file.seek(offset)
            content.update(file.read(_SAMPLE_BYTES))
    # The hub's cache names a file by its content, and dates it by its download.
    version = target.name if target.parent.name == "blobs" else status.st_mtime_ns
    return path.name, status.st_size, version, content.hexdigest()


def _kernel(layer: Any) -> object:
    """The CPU's backend packs a block in its own way for each instruction set."""
    return layer.get_attn_backend().__qualname__, getattr(layer, "isa", None)


def _uses_long_rope(model: Any) -> bool:
    """vLLM gives all positions LongRoPE's long factors if the context exceeds the original one."""
    text = model.hf_text_config
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    key = "original_max_position_embeddings"
    return "long_factor" in rope and model.max_model_len > (rope.get(key) or getattr(text, key, 0))


def _plain(value: Any) -> object:
    """A config as JSON that is equal in every process, without the keys that say where it came from."""
    if isinstance(value, Mapping):
        named = {str(key): item for key, item in value.items() if key != "transformers_version"}
        return {key: _plain(item) for key, item in named.items() if not key.startswith("_")}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    # Any other object's text may hold its address.
    return value if isinstance(value, str | int | float | None) else type(value).__name__
