"""`pdctl top`."""

import sys
from typing import Annotated

import typer

from pdctl.cli.options import NameArgument
from pdctl.cli.output import console, require_linux
from pdctl.errors import BadInputError


def command(
    name: NameArgument = None,
    once: Annotated[bool, typer.Option("--once", help="Print one frame, as in a pipe.")] = False,
    interval: Annotated[
        float, typer.Option("--interval", "-d", metavar="SECONDS", help="The time between frames.")
    ] = 2.0,
) -> None:
    """Watch a deployment's cores, engines, keys and requests.

    \b
    Example:
      pdctl top
    """
    require_linux("top")
    if not 0.2 <= interval <= 60:
        raise BadInputError(f"--interval can't be {interval:g}", "Give from 0.2 to 60 seconds.")
    from pdctl.cli.top.watcher import Watcher
    from pdctl.runtime import client

    watcher, screen = Watcher(client.find(name)), console()
    if once or screen.is_dumb_terminal or not (sys.stdin.isatty() and sys.stdout.isatty()):
        from pdctl.cli.top.frame import print_frame

        return print_frame(screen, watcher.look_for(interval))

    from pdctl.cli.top.app import TopApp

    app = TopApp(watcher, interval)
    app.run(mouse=False)  # so that the terminal can select a request's id
    raise typer.Exit(app.return_code or 0)
