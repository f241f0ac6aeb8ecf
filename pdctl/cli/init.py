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
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    python: PythonOption = None,
    sysroot: SysrootOption = None,
) -> None:
    """Write a short, commented topology for this machine.

    \b
    Example:
      pdctl init Qwen/Qwen3-8B
      pdctl up -t topology.yaml
    """
    from pdctl.plan.starter import write_starter
    from pdctl.runtime.inputs import preview
    from pdctl.topology.load import load_topology

    to_stdout = str(output) == "-"
    if output.exists() and not (force or to_stdout):
        raise BadInputError(f"{output} exists", "Pass --force to replace it, or another --output.")
    if not to_stdout and (output.is_dir() or not output.parent.is_dir()):
        raise BadInputError(f"can't write the file {output}", "Name a file in a folder that exists.")
    topology = load_topology(None, model, [f"platform={platform}"], python)
    text, plan = write_starter(topology, partial(preview, sysroot=sysroot))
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
