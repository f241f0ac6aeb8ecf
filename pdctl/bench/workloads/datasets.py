"""`--dataset-path`: a trace or prompts, told apart by their content."""

from pathlib import Path

from pdctl.bench.workloads.files import looks_like_json, read_head, read_text
from pdctl.bench.workloads.prompts import PROMPT_KEYS, read_prompts
from pdctl.bench.workloads.traces import read_trace
from pdctl.bench.workloads.workload import Workload
from pdctl.errors import BadInputError
from pdctl.units import MIB, format_size

HEAD_BYTES = 64 * MIB  # Azure's 2024 traces are a week long, and over a gigabyte


def _is_trace(path: Path, text: str) -> bool:
    head = text[: 2**16].lower()

    def has_key(*names: str) -> bool:
        return any(f'"{name}"' in head for name in names)

    if not looks_like_json(head):
        return path.suffix.lower() not in (".json", ".jsonl")
    # Prompts may come with their lengths too.
    is_prompts = has_key(*PROMPT_KEYS, "messages", "conversations") and not has_key("timestamp")
    return has_key("input_length", "contexttokens", "request tokens") and not is_prompts


def read_dataset(path: Path) -> Workload:
    """`path` may be a pipe, which can be read only once."""
    text, whole = read_head(path, HEAD_BYTES)
    if _is_trace(path, text):
        return read_trace(path, text, whole=whole)
    if not whole and not path.is_file():
        raise BadInputError(f"{path} is a pipe of over {format_size(HEAD_BYTES)}", "save it as a file")
    return read_prompts(path, text if whole else read_text(path))
