import json
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pdctl.cli.options import PythonOption, SysrootOption
from pdctl.cli.output import note, say, warn
from pdctl.errors import BadInputError


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id, or a local folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write it; - prints it.")
    ] = Path("topology.yaml"),
    platform: Annotated[
        str,
        typer.Option(metavar="NAME", help="cpu, which leaves any GPUs unused; xpu, cuda, rocm or ascend."),
    ] = "auto",
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The name that clients ask for.")
    ] = None,
    tool_call_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help="vLLM's parser of tool calls. Unset: a known model's.")
    ] = None,
    reasoning_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help="vLLM's parser of thinking. Unset: a known model's.")
    ] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FOLDER", help="A LoRA adapter to serve; repeats.")
    ] = None,
    api_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The keys that clients may send, one a line.")
    ] = None,
    speculation: Annotated[
        bool, typer.Option("--speculation", help="Speeds up answers that copy from their prompt.")
    ] = False,
    disk_cache: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep so much of prompts' KV on disk, such as 50GiB.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    python: PythonOption = None,
    sysroot: SysrootOption = None,
) -> None:
    """Write a short, commented topology for this machine.

    \b
    Example:
      pdctl init Qwen/Qwen3-8B --served-model-name chat
      pdctl up -t topology.yaml
    """
    from pdctl.plan.starter import write_starter
    from pdctl.proxy.settings import read_keys
    from pdctl.runtime.inputs import preview
    from pdctl.topology.load import load_topology

    to_stdout = str(output) == "-"
    if output.exists() and not (force or to_stdout):
        raise BadInputError(f"{output} exists", "Pass --force to replace it, or another --output.")
    if not to_stdout and (output.is_dir() or not output.parent.is_dir()):
        raise BadInputError(f"can't write the file {output}", "Name a file in a folder that exists.")
    flags = {
        "served-model-name": served_model_name,
        "enable-auto-tool-choice": bool(tool_call_parser),
        "tool-call-parser": tool_call_parser,
        "reasoning-parser": reasoning_parser,
        "enable-lora": bool(adapter),
        "lora-modules": list(map(_read_adapter, adapter or ())),
    }
    keys = {"speculation": speculation, **{f"engine.args.{flag}": value for flag, value in flags.items()}}
    keys["cache.disk"] = disk_cache
    if api_key_file:
        read_keys(api_key_file)
        keys["proxy.api_key_file"] = str(api_key_file)
    overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value]
    topology = load_topology(None, model, [f"platform={platform}", *overrides], python)
    text, plan = write_starter(topology, partial(preview, sysroot=sysroot, report=note))
    for assumption in plan.assumptions:
        note(f"assumed: {assumption}")
    for warning in plan.warnings:
        warn(warning)
    if to_stdout:
        say(text.rstrip("\n"))
    else:
        output.write_text(text, encoding="utf-8")
        say(f"Wrote {output}. Next:")
        say(f"  pdctl plan -t {shlex.quote(str(output))}")
        say(f"  pdctl up -t {shlex.quote(str(output))}")


def _read_adapter(text: str) -> str:
    """A folder is made absolute, so that the file works from anywhere. Anything else may be on the hub."""
    name, _, source = text.partition("=")
    if not (name and source) or "=" in source:
        raise BadInputError(f"--adapter {text!r} is not NAME=FOLDER", "Write it like sql=adapters/sql.")
    folder = Path(source).expanduser()
    return f"{name}={folder.absolute() if folder.is_dir() else source}"
