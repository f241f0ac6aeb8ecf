"""`pdctl restart`."""

from typing import TYPE_CHECKING

from pdctl.cli.options import NameOption, TargetArgument
from pdctl.cli.output import note, require_linux, say
from pdctl.cli.reload import TimeoutOption

if TYPE_CHECKING:
    from pdctl.runtime.status import Status
    from pdctl.runtime.store.state_file import Record


def command(target: TargetArgument = None, name: NameOption = None, timeout: TimeoutOption = None) -> None:
    """Restart engines one at a time, without dropping a request.

    INSTANCE is an engine, a role, or `proxy`; without it, every engine.
    A deployment that has failed is started again, in the background.

    \b
    Example:
      pdctl restart decode-0
    """
    require_linux("restart")
    from pdctl.runtime import client

    record, instance = client.find_target(target, name)
    if client.status_of(record).state == "failed":
        status = _start_again(record)
    else:
        status = client.ask(
            client.find_running(record.name), "restart", say, instance=instance, drain_timeout=timeout
        )
    say(f"{status.name} is {status.state}")


def _start_again(record: "Record") -> "Status":
    from pdctl.cli.up import see_to_ready
    from pdctl.runtime import client
    from pdctl.runtime.launch import launch_again

    client.stop(record, at_once=True)  # it may still be clearing up
    launched = launch_again(record, note)
    status = see_to_ready(launched)
    launched.detach()
    return status
