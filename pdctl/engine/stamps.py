"""Short digests that change whenever the files of a model or an adapter do."""

import hashlib
import json
from pathlib import Path

from pdctl.units import MIB

# A served name that starts so is no model. It is the one way to have vLLM itself report a fingerprint.
# The rest is the fingerprint, and then @COMMIT if that is known.
FINGERPRINT_ALIAS = "pdctl-fingerprint-"

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".tensors")
_READ_BY_VLLM = (*_WEIGHTS, ".json", ".txt", ".model", ".tiktoken", ".jinja", ".py")
_LARGEST_HASHED = MIB


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def local_stamp(path: Path) -> str:
    """Of a file, or of those in a folder that vLLM may read. Empty if it can't be read."""
    try:
        if path.is_file():
            return digest(_file_stamp(path))
        files = (*path.iterdir(), *path.glob("[0-9]*_*/*"), *path.glob("additional_chat_templates/*"))
        read = (file for file in files if set(file.suffixes).intersection(_READ_BY_VLLM) and file.is_file())
        return digest({str(file.relative_to(path)): _file_stamp(file) for file in read})
    except OSError:
        return ""


def _file_stamp(path: Path) -> object:
    status = path.stat()
    if status.st_size <= _LARGEST_HASHED:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    # Reading 100 GB would take minutes. A copy may keep a file's size and mtime, but never its ctime.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
