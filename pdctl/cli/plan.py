import os
import sys
from typing import Annotated

import typer

from pdctl.cli.options import JsonOption, ModelOption, PythonOption, SetOption, SysrootOption, TopologyOption
from pdctl.cli.output import print_json, say, warn
from pdctl.errors import BadInputError


def command(
    topology: TopologyOption = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    sysroot: SysrootOption = None,
    shell: Annotated[bool, typer.Option("--shell", help="Print the exact commands, as a script.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what `up` would do, and why. It starts nothing.

    \b
    Example:
      pdctl plan -t two-socket
      pdctl plan --model Qwen/Qwen3-8B --set decode.replicas=2 --shell
    """
    from pdctl.plan.render import documents, text
    from pdctl.runtime.inputs import preview
    from pdctl.topology.load import load_topology

    if shell and as_json:
        raise BadInputError("--shell and --json are two forms of the same plan", "Pass one of them.")
    wanted = load_topology(topology, model, overrides or (), python)
    plan, host = preview(wanted, sysroot=sysroot)
    if as_json:
        print_json(documents.as_json(plan))
    elif shell:
        script = documents.as_shell(plan, sys.executable, for_terminal=sys.stdout.isatty())
        sys.stdout.buffer.write(os.fsencode(f"{script}\n"))
        sys.stdout.flush()
    else:
        say("\n".join(text.draw(plan, host)))
    for warning in documents.masked(plan).warnings:
        warn(warning)
