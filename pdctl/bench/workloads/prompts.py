"""The user's own prompts: JSON Lines, or ShareGPT's list of conversations."""

from itertools import islice
from pathlib import Path
from typing import Any

from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.workloads.files import json_rows
from pdctl.bench.workloads.workload import MAX_REQUESTS, Workload
from pdctl.errors import BadInputError
from pdctl.topology.workload import MAX_TOKENS

DEFAULT_OUTPUT_LEN = 128
BYTES_PER_TOKEN = 4
PROMPT_KEYS = ("prompt", "text")
OUTPUT_KEYS = ("output_tokens", "max_tokens", "max_completion_tokens", "output_len")
REPLY_ROLES = ("gpt", "chatgpt", "bing", "bard", "assistant")
FIX = 'write each line like {"prompt": "Hello", "output_tokens": 64}, or use ShareGPT\'s format'


def _estimate_tokens(text: str) -> int:
    return max(1, len(text.encode()) // BYTES_PER_TOKEN)


def _lower_keys(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return {key.strip().lower(): item for key, item in value.items()}


def _turn(turn: Any) -> tuple[bool, str]:
    """Whether it is the model's, and its text."""
    turn = _lower_keys(turn)
    text = turn.get("value", turn.get("content"))
    if not isinstance(text, str):
        raise ValueError("a turn has no text")
    return str(turn.get("from", turn.get("role"))).lower() in REPLY_ROLES, text


def _conversation(row: dict[str, Any]) -> tuple[str, str]:
    """The prompt and its reply, if there is one. Turns are joined, so that no chat template is needed."""
    listed = row.get("conversations", row.get("messages"))
    if not isinstance(listed, list):
        raise ValueError("no prompt, messages or conversations")
    turns = [_turn(turn) for turn in listed]
    if "conversations" in row:
        # vLLM, too, takes ShareGPT's first exchange. Some conversations start with the model's turn.
        first = next((i for i, (is_reply, _) in enumerate(turns) if not is_reply), len(turns))
        turns = turns[first : first + 2]
        return (turns[0][1] if turns else ""), (turns[1][1] if turns[1:] else "")
    reply = turns.pop()[1] if turns and turns[-1][0] else ""
    return "\n\n".join(text for _, text in turns), reply


def _request(value: Any) -> BenchRequest | None:
    row = {"prompt": value} if isinstance(value, str) else _lower_keys(value)
    key = next((key for key in PROMPT_KEYS if key in row), None)
    text, reply = (row[key], "") if key else _conversation(row)
    if not isinstance(text, str):
        raise ValueError("the prompt is not text")
    length = next((row[key] for key in OUTPUT_KEYS if row.get(key) is not None), None)
    if length is None:
        length = _estimate_tokens(reply) if reply else DEFAULT_OUTPUT_LEN
    digits = str(length).strip().removesuffix(".0")
    if not (digits.isdecimal() and 0 < int(digits) <= MAX_TOKENS):
        raise ValueError(f"the output length {digits[:40]!r} is not a whole number from 1 to {MAX_TOKENS:,}")
    return BenchRequest(_estimate_tokens(text), int(digits), text=text) if text.strip() else None


def read_prompts(path: Path, text: str) -> Workload:
    rows = []
    for line, value in islice(json_rows(path, text), MAX_REQUESTS):
        try:
            rows.append(_request(value))
        except ValueError as error:
            raise BadInputError(f"{path}, line {line}: {error}", FIX) from None
    requests = tuple(filter(None, rows))
    if not requests:
        raise BadInputError(f"{path} holds no prompts", FIX)
    notes = []
    if len(requests) < len(rows):
        notes.append(f"left out {len(rows) - len(requests)} empty prompts of {path.name}")
    if len(rows) == MAX_REQUESTS:
        notes.append(f"read only the first {MAX_REQUESTS:,} prompts of {path.name}")
    return Workload(f"prompts of {path.name}", requests, "prompts", tuple(notes))
