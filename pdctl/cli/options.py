"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

TopologyOption = Annotated[
    str | None,
    typer.Option("--topology", "-t", metavar="FILE", help="A topology file, or a shipped config's name."),
]
ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="Use this model instead of the file's.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting: decode.replicas=2."),
]
PythonOption = Annotated[
    str | None, typer.Option("--python", metavar="PATH", help="The Python of a vLLM environment.")
]
SysrootOption = Annotated[
    Path | None, typer.Option("--sysroot", metavar="DIR", help="Read another machine's /sys and /proc here.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
NameArgument = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The deployment; optional when only one runs.")
]
TargetArgument = Annotated[
    str | None, typer.Argument(metavar="[INSTANCE]", help="An instance; or a deployment, for all of it.")
]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The deployment; optional when only one runs.")
]
