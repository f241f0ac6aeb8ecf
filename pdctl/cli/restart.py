"""`pdctl restart`."""

from pdctl.cli.options import NameOption, TargetArgument
from pdctl.cli.output import require_linux, say


def command(target: TargetArgument = None, name: NameOption = None) -> None:
    """Restart engines one at a time, without dropping a request.

    INSTANCE is an engine, a role, or `proxy`; without it, every engine.

    \b
    Example:
      pdctl restart decode-0
    """
    require_linux("restart")
    from pdctl.runtime import client

    record, instance = client.find_target(target, name)
    status = client.ask(client.find_running(record.name), "restart", say, instance=instance)
    say(f"{status.name} is {status.state}")
