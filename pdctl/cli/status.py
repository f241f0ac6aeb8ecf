"""`pdctl status`."""

from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from pdctl.cli.options import JsonOption, NameArgument
from pdctl.cli.output import print_json, require_linux, say, warn
from pdctl.errors import BadInputError


def command(
    name: NameArgument = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show each engine's cores, memory and load too.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing the verbose view.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Say what is serving, whether it is well, and what to do if not.

    \b
    Example:
      pdctl status --verbose
    """
    require_linux("status")
    from pdctl.runtime import client

    if as_json:
        if watch:
            raise BadInputError("--json prints one document, so it can't --watch", "Leave one of them out.")
        return print_json(asdict(client.status_of(client.find(name))))

    from pdctl.cli import deployment_view as view

    if watch:
        with suppress(KeyboardInterrupt), view.live(keep=True) as show:
            for status in client.follow(client.find(name), interval=1):
                show(status)
        return
    running = (
        [client.status_of(each) for each in client.known_records() if each.is_running] if name is None else []
    )
    for index, status in enumerate(running or [client.status_of(client.find(name))]):
        if index:
            say()
        (view.show if verbose else view.show_summary)(status)
        for warning in status.warnings:
            warn(warning)
