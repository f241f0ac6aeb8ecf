"""`pdctl reload`."""

from typing import Annotated

import typer

from pdctl.cli.options import NameArgument
from pdctl.cli.output import require_linux, say

TimeoutOption = Annotated[
    float | None,
    typer.Option(
        "--timeout", min=0, metavar="SECONDS", help="Cut requests that keep an engine busy for longer."
    ),
]


def command(name: NameArgument = None, timeout: TimeoutOption = None) -> None:
    """Read the topology file again, and change only what differs.

    A new model is downloaded first, and rolled back if it fails.
    Requests in flight are waited for.

    \b
    Example:
      pdctl reload two-socket
    """
    require_linux("reload")
    from pdctl.runtime import client

    status = client.ask(client.find_running(name), "reload", say, drain_timeout=timeout)
    say(f"{status.name} is {status.state}")
