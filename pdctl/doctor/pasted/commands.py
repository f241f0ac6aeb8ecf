"""The `vllm serve` commands in a text."""

import json
import re
from typing import Any

from pdctl.doctor.facts import Command

START = r"vllm serve |vllm\.entrypoints\.[\w.]{0,40}(?:api_server|entry)\b"
_LONGEST = 8000
_FLAG = re.compile(r"""\s--?([a-z][\w.-]{0,60})(?:[= ] {0,20}["']?([^\s"'-][^\s"']{0,200}))?""")
_KV_CONFIG = re.compile(r"""--kv[-_]transfer[-_]config["',= \s-]{1,40}(?=\{)""")
_SHORT = {"tp": "tensor-parallel-size", "pp": "pipeline-parallel-size", "dp": "data-parallel-size"}


def find_commands(text: str) -> tuple[Command, ...]:
    text = re.sub(r"\\\s", " ", text)
    starts = [match.start() for match in re.finditer(START, text, re.ASCII)][:64]
    # A fragment that starts in the middle of a command.
    if (first := _KV_CONFIG.search(text)) and (not starts or first.start() < starts[0]):
        starts.insert(0, first.start())
    ends = [*starts[1:], len(text)]
    return tuple(
        _command(text[start : min(end, start + _LONGEST)]) for start, end in zip(starts, ends, strict=False)
    )


def _command(text: str) -> Command:
    own_lines = re.split(r"""\n(?![-"'{}])""", text, maxsplit=1)[0]
    flags = {_SHORT.get(name, name.replace("_", "-")): value for name, value in _FLAG.findall(own_lines)}
    match = _KV_CONFIG.search(text)
    return Command(flags, *_kv_config(text[match.end() :])) if match else Command(flags)


def _kv_config(text: str) -> tuple[dict[str, Any], str]:
    """The object that `text` starts with, or else why it is not JSON."""
    text = text.replace('\\"', '"')
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)[0], ""
    except RecursionError:
        return {}, "it is nested too deeply"
    except ValueError as error:
        shown = text[: text.find("}") + 1 or 200]
        # The shell or a template completes these, and the writer shortened those.
        if re.search(r"[$<]|\{\{|\.\.\.|…", shown):
            return {}, ""
        return {}, f"{shown[:200]}: {getattr(error, 'msg', error)}"
