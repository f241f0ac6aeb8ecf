"""Short digests that change whenever the files of a model or an adapter do."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from pdctl.units import MIB

# A served name that starts so is no model. It is the one way to have vLLM itself report a fingerprint.
# The rest is the fingerprint, and then @COMMIT or the mark and a `content_stamp`, if either is known.
FINGERPRINT_ALIAS = "pdctl-fingerprint-"
CONTENT_MARK = "+files-"

# What vLLM and Transformers look for by name. It has all the weights that the connector stamps.
_LOADED = re.compile(
    r".*\.(safetensors|bin|pt|pth|gguf|tensors|model(\.v\w+)?|tiktoken|tokenizer|spm|codes|jinja)"
    r"|.*(config|token|vocab|merges|dict|template|process|quant|model(ing|ling)).*\.(json|txt|py)"
    r"|.*(index|params|modules|tekken|normalizer|emoji|map|word_|weight_names).*\.json"
)
_LARGEST_HASHED = MIB
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def local_stamp(path: Path) -> str:
    """Of a file, or of those in a folder that vLLM may read. Empty if it can't be read."""
    try:
        if path.is_file():
            return digest(_file_stamp(path))
        return digest({str(file.relative_to(path)): _file_stamp(file) for file in _loaded_files(path)})
    except OSError:
        return ""


def content_stamp(files: Iterable[Path]) -> str:
    """Equal for copies on two hosts, so it has no times. Each file's first sample is its header."""
    content = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        content.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                content.update(file.read(_SAMPLE_BYTES))
    return content.hexdigest()[:16]


def _loaded_files(folder: Path) -> list[Path]:
    """Also those that a config or the model's own code names. Such code may load any module or JSON."""
    listed = (*folder.iterdir(), *folder.glob("[0-9]*_*/*"), *folder.glob("additional_chat_templates/*"))
    files = [file for file in listed if file.is_file()]
    text = b"".join(file.read_bytes() for file in files if file.match("*config*.json"))
    suffixes = (".py", ".json") if b'"auto_map"' in text else ()
    text += b"".join(file.read_bytes() for file in files if suffixes and file.suffix == ".py")
    return [
        file
        for file in files
        if _LOADED.fullmatch(file.name)
        or file.suffix in suffixes
        or (file.suffix and os.fsencode(file.name) in text)
    ]


def _file_stamp(path: Path) -> object:
    status = path.stat()
    if status.st_size <= _LARGEST_HASHED:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    # Reading 100 GB would take minutes. A copy may keep a file's size and mtime, but never its ctime.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
