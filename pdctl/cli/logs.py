"""`pdctl logs`."""

import re
import time
from collections import deque
from contextlib import suppress
from typing import Annotated

import typer

from pdctl.cli.options import NameOption, TargetArgument
from pdctl.cli.output import require_linux
from pdctl.errors import BadInputError, PdctlError
from pdctl.text import printable


def command(
    target: TargetArgument = None,
    name: NameOption = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, help="Start this many lines back.")
    ] = None,
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="Only the lines of the request with this X-Request-Id.")
    ] = None,
) -> None:
    """Print the logs, merged by time and labelled.

    INSTANCE is an engine, `proxy`, or `pdctl` for the supervisor's own events.

    \b
    Example:
      pdctl logs -f decode-0
      pdctl logs --request 5f1c9a7e
    """
    require_linux("logs")
    from pdctl.masking import mask_text
    from pdctl.runtime import client
    from pdctl.runtime.store import logs

    record, instance = client.find_target(target, name)
    known = sorted({*logs.sources(record.name), *(each.name for each in record.status.instances)})
    if instance and instance not in known:
        raise BadInputError(
            f"{record.name} has no instance {instance!r}", f"Choose one of: {', '.join(known)}."
        )
    if request is not None and not re.fullmatch(r"[!-~]+", request):
        raise BadInputError(f"{request!r} is not a request's id", "Use the X-Request-Id of its answer.")
    reader, width = logs.Reader(record.name, instance, request), max(map(len, known))
    lines = reader.read() if tail is None else iter(deque(reader.read(), tail))
    if request and not follow and tail != 0:
        if not (found := list(lines)):
            raise PdctlError(
                f"no line of {record.name}'s logs has the request {request}",
                "Use the X-Request-Id of its answer. A request is logged when it ends, in this run's logs.",
            )
        lines = iter(found)
    with suppress(KeyboardInterrupt):
        while True:
            more = follow and record.is_running
            for line in lines:
                text = printable(mask_text(line.text))
                print(f"{line.time[11:23]} {line.source:<{width}} | {text}", flush=follow)
            if not more:
                return
            time.sleep(0.2)
            lines = reader.read()
