"""The files of a model: which of them vLLM needs, and what a folder of them says."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from pdctl.engine.config_keys import number
from pdctl.engine.model import Model
from pdctl.engine.model_config import model_from_config, parse_config
from pdctl.errors import BadInputError
from pdctl.units import MIB

MAX_JSON_BYTES = 100 * MIB  # safetensors' own limit for a header

CONFIGS = ("config.json", "params.json")
_SAFETENSORS = re.compile(r"(?!consolidated|adapter_|\.)[^/]+\.safetensors")
_CONSOLIDATED = re.compile(r"consolidated[^/]*\.safetensors")
# One format is enough. In order of preference: its files, and their index. Mistral publishes the first two.
_FORMATS = (
    (_SAFETENSORS, "model.safetensors.index.json"),
    (_CONSOLIDATED, "consolidated.safetensors.index.json"),
    (re.compile(r"pytorch_model[^/]*\.bin"), "pytorch_model.bin.index.json"),
)
_READ_CONSOLIDATED = ("auto", "mistral")  # values of vLLM's --load-format
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.jinja", "*.py")
_TOKENIZERS = ("tokenizer.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken", "tekken.json")
# Sentence Transformers keeps the steps after the model in folders, such as 1_Pooling and 2_Dense.
_STEP_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_POOLING_STEP = re.compile(r"\d+_Pooling/config\.json")
_SENTENCE_CONFIG = "sentence_bert_config.json"
_SHARD = re.compile(r"-\d+-of-(\d+)\.\w+$")
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def config_file(name: str, files: Collection[str]) -> str:
    for config in CONFIGS:
        if config in files:
            return config
    if any(file.lower().endswith(".gguf") for file in files):
        raise gguf_error(name)
    if "adapter_config.json" in files:
        raise BadInputError(
            f"{name} is an adapter, not a whole model", "Use its base model, or merge the two."
        )
    raise BadInputError(
        f"{name} has no config.json", "Name the folder or repository that holds config.json and the weights."
    )


def gguf_error(name: str) -> BadInputError:
    return BadInputError(
        f"{name} is in GGUF format, which pdctl does not serve",
        "Use the model's Hugging Face form, with config.json and safetensors files.",
    )


def weight_files(files: Collection[str]) -> list[str]:
    found = (sorted(filter(pattern.fullmatch, files)) for pattern, _ in _FORMATS)
    return next(filter(None, found), [])


def wanted_files(sizes: Mapping[str, int], load_format: str) -> dict[str, int]:
    """Of Mistral's two copies of a model, only the one that vLLM takes, which decides its tokenizer too."""
    is_mistral = (
        load_format in _READ_CONSOLIDATED
        and "params.json" in sizes
        and any(map(_CONSOLIDATED.fullmatch, sizes))
    )
    return {file: size for file, size in sizes.items() if not (is_mistral and _SAFETENSORS.fullmatch(file))}


def has_format(folder: Path, load_format: str) -> bool:
    """False where Mistral's own copy is the only one, and another format was asked for."""
    return load_format in _READ_CONSOLIDATED or not any(
        map(_CONSOLIDATED.fullmatch, weight_files(list_folder(folder)))
    )


def is_small(file: str) -> bool:
    return "/" not in file and any(fnmatchcase(file, pattern) for pattern in _SMALL_FILES)


def small_files(files: Collection[str]) -> list[str]:
    """Configs, tokenizer and code, without what would point vLLM at weights that we leave out."""
    index = next(index for pattern, index in _FORMATS if any(map(pattern.fullmatch, files)))
    is_mistral = index.startswith("consolidated")
    return sorted(
        file
        for file in files
        if _STEP_FILE.fullmatch(file)
        or (
            is_small(file)
            and (file == index or not file.endswith(".index.json"))
            and (is_mistral or file != "params.json")
        )
    )


def has_pooling_step(files: Collection[str]) -> bool:
    """vLLM then serves embeddings, whatever the architecture."""
    return "modules.json" in files and any(map(_POOLING_STEP.fullmatch, files))


def list_folder(folder: Path) -> list[str]:
    paths = (*folder.iterdir(), *folder.glob("[0-9]*_*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def missing_weights(folder: Path) -> str | None:
    """What is wrong with the folder's weights, if anything."""
    weights = weight_files(list_folder(folder))
    if not weights:
        return "it has no safetensors or PyTorch weights"
    # Some models count their shards from 0, so the count is a lower bound.
    counts = [int(shard[1]) for shard in map(_SHARD.search, weights) if shard]
    if counts and len(counts) < counts[0]:
        return f"it has {len(counts)} of {counts[0]} weight files"
    for file in weights:
        if file.endswith(".safetensors") and _count_tensors(folder / file) is None:
            return f"{file} is cut short, or is only a Git LFS pointer"
    return None


def is_complete(folder: Path) -> bool:
    files = list_folder(folder)
    has_tokenizer = any(fnmatchcase(file, pattern) for file in files for pattern in _TOKENIZERS)
    if (
        "modules.json" in files
        and b"_Pooling" in _head(folder / "modules.json")
        and not has_pooling_step(files)
    ):
        return False
    return has_tokenizer and any(config in files for config in CONFIGS) and not missing_weights(folder)


def read_folder(name: str, folder: Path) -> Model:
    """`path` is set only if the weights are all there."""
    files = list_folder(folder)
    model = model_from_config(name, parse_config(name, _head(folder / config_file(name, files))))
    if has_pooling_step(files):
        model = replace(model, is_pooling=True)
    if model.is_pooling and _SENTENCE_CONFIG in files:
        own = parse_config(f"{name} in {_SENTENCE_CONFIG}", _head(folder / _SENTENCE_CONFIG))
        model = replace(model, max_positions=number(own, "max_seq_length") or model.max_positions)
    if missing_weights(folder):
        return model
    weights = [folder / file for file in weight_files(files)]
    model = replace(model, path=str(folder))
    if model.quantized_bytes:  # packed tensors hide the number of parameters
        return replace(model, quantized_bytes=sum(path.stat().st_size for path in weights))
    counts: Counter[str] = sum((_count_tensors(path) or Counter() for path in weights), Counter())
    if not counts:
        return model
    return replace(
        model, parameters=counts.total(), dtype=_DTYPES.get(counts.most_common()[0][0], model.dtype)
    )


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_JSON_BYTES))


def _count_tensors(path: Path) -> Counter[str] | None:
    """Elements by dtype, from a safetensors header. None unless it is such a file, and whole."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_JSON_BYTES:
            return None
        header = file.read(length)
    counts: Counter[str] = Counter()
    end = 0
    try:
        for key, tensor in json.loads(header).items():
            if key != "__metadata__":
                counts[tensor["dtype"]] += math.prod(map(int, tensor["shape"]))
                end = max(end, tensor["data_offsets"][1])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    return counts if 8 + length + end <= path.stat().st_size else None
