"""The `vllm serve` commands, flags and variables in a text."""

import json
import re
from typing import Any

from pdctl.doctor.facts import Command
from pdctl.engine.settings import full_name

START = r"vllm serve |vllm\.entrypoints\.[\w.]{0,40}(?:api_server|entry)\b"
_LONGEST = 8000
_FLAG = re.compile(r"""\s--?([a-z][\w.-]{0,60})(?:[= ] {0,20}["']?([^\s"'-][^\s"']{0,200}))?""")
_KV_CONFIG = re.compile(r"""--kv[-_]transfer[-_]config["',= \s-]{1,40}(?=\{)""")
_VARIABLE = re.compile(
    r"\b((?:VLLM|UCX|NIXL|OMP|ZE|ASCEND|TORCH|PYTORCH|TRITON|CUDA|HIP|LD|[NH]?CCL|GLOO|FI)_[A-Z0-9_]{1,60})="
    r"""(?:"([^"\n]{0,4000})"|'([^'\n]{0,4000})'|["']?([^\s"'`;]{0,4000}))"""
)
# Messages recommend variables too: "For debugging consider passing CUDA_LAUNCH_BLOCKING=1".
_RECOMMENDS = re.compile(
    r"\b(?:set|setting|passing|try|use|using|with|variable|var|run)\W{1,3}(?:export )?$", re.IGNORECASE
)
_LOGGED_ARGUMENTS = re.compile(
    r"(?:non-default args: |args: Namespace\(|LLM engine \(v\S{1,60} with config: ).*"
)
_ARGUMENT = re.compile(r"\b([a-z][a-z_]{1,60})(?:': |=)'?([\w./-]{1,200})")
_CONTAINER_FLAG = re.compile(r"(--(?:ipc|pid|shm-size|gpus|network))[= ](\w{1,20})")


def find_variables(text: str) -> dict[str, str]:
    return {
        match[1]: match[2] or match[3] or match[4] or ""
        for match in _VARIABLE.finditer(text)
        if not _RECOMMENDS.search(text[max(0, match.start() - 30) : match.start()].rpartition("\n")[2])
    }


def find_flags(text: str) -> dict[str, str]:
    """Those that vLLM logs as it starts, in the form of its command line; and those of a container."""
    flags = {}
    for name, value in _ARGUMENT.findall(" ".join(_LOGGED_ARGUMENTS.findall(text))):
        if value not in ("None", "False"):
            is_connector_key = name in ("kv_connector", "kv_role", "kv_load_failure_policy")
            flags[name if is_connector_key else f"--{name.replace('_', '-')}"] = (
                "" if value == "True" else value
            )
    for command in re.findall(r"(?:docker|podman) run .*", re.sub(r"\\\s", " ", text)):
        flags.update(_CONTAINER_FLAG.findall(command))
    return flags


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
    flags = {full_name(name.replace("_", "-")): value for name, value in _FLAG.findall(own_lines)}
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
