"""A file for `vllm serve --config`, as the command line that vLLM makes of it."""

import json
import re
from collections.abc import Iterator

import yaml

_KEY = re.compile(r"[a-z][\w.-]{0,60}")
_OWN_KEYS = re.compile(
    r"^[\"']?(?:kv.transfer.config|(?:tensor|pipeline|data).parallel.size|max.model.len|max.num.seqs|dtype"
    r"|gpu.memory.utilization|enforce.eager|served.model.name|block.size|port|host)[\"']? ?:",
    re.MULTILINE,
)


def config_commands(text: str) -> Iterator[str]:
    """For the text as a whole, or for each of its fenced blocks."""
    for part in re.split(r"^```.*$", text, flags=re.MULTILINE):
        config = _mapping(part) if _OWN_KEYS.search(part) else None
        if config and all(isinstance(key, str) and _KEY.fullmatch(key) for key in config):
            flags = (_flag(str(key), value) for key, value in config.items() if value not in (False, None))
            yield " ".join(["vllm serve", *flags])


def _mapping(text: str) -> dict[object, object] | None:
    try:
        # An alias can stand for more than fits in memory.
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            return None
        document = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError):
        return None
    return document if isinstance(document, dict) else None


def _flag(key: str, value: object) -> str:
    if value is True:
        return f"--{key}"
    text = json.dumps(value, default=str, skipkeys=True) if isinstance(value, dict) else str(value)
    return f"--{key} '{' '.join(text.split())}'"
