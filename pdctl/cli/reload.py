"""`pdctl reload`."""

from pdctl.cli.options import NameArgument
from pdctl.cli.output import require_linux, say


def command(name: NameArgument = None) -> None:
    """Read the topology file again, and change only what differs.

    \b
    Example:
      pdctl reload two-socket
    """
    require_linux("reload")
    from pdctl.runtime import client

    status = client.ask(client.find_running(name), "reload", say)
    say(f"{status.name} is {status.state}")
