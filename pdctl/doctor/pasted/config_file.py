"""A file for `vllm serve --config`, as the command line that vLLM makes of it."""

import re
from collections.abc import Iterator
from contextlib import suppress

import yaml

from pdctl.engine.settings import EngineSettings

_KEY = re.compile(r"[a-z][\w.-]{0,60}")
_OWN_KEYS = re.compile(
    r"^[\"']?(?:kv.transfer.config|(?:tensor|pipeline|data).parallel.size|max.model.len|max.num.seqs|dtype"
    r"|gpu.memory.utilization|enforce.eager|served.model.name|block.size|port|host)[\"']? ?:",
    re.MULTILINE,
)
_YAML_LINE = re.compile(r"\s{0,80}(?:#.*|- .*|[\"']?[a-z][\w.-]{0,60}[\"']?:.*)?")


def config_lines(text: str) -> Iterator[str]:
    """For the text as a whole, or for each of its fenced blocks: the command, or the error that vLLM logs."""
    for part in filter(_OWN_KEYS.search, re.split(r"^```.*$", text, flags=re.MULTILINE)):
        try:
            # An alias can stand for more than fits in memory.
            has_alias = any(isinstance(token, yaml.AliasToken) for token in yaml.scan(part))
            config = None if has_alias else yaml.safe_load(part)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            if all(map(_YAML_LINE.fullmatch, part.splitlines())):
                yield f"ERROR Unable to read the config file: {' '.join(str(error).split())}"
            continue
        if isinstance(config, dict) and all(isinstance(key, str) and _KEY.fullmatch(key) for key in config):
            flags = {key: value for key, value in config.items() if value is not False}
            with suppress(TypeError):  # a key that JSON can't hold, such as a date
                yield " ".join(" ".join(["vllm serve", *EngineSettings(flags).argv()]).split())
