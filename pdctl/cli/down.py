"""`pdctl down`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.options import NameArgument
from pdctl.cli.output import note, require_linux, warn

if TYPE_CHECKING:
    from pdctl.runtime.store.state_file import Record


def command(
    name: NameArgument = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Drain for less than supervisor.drain_timeout."),
    ] = None,
) -> None:
    """Let requests finish, stop a deployment, and clear up.

    Ctrl-C while it drains stops it at once.

    \b
    Example:
      pdctl down two-socket --timeout 10
    """
    require_linux("down")
    from pdctl.runtime import client
    from pdctl.runtime.system.cleanup import sweep_abandoned

    if name is None:
        records, is_clean = client.known_records(), True
        for record in records:
            if record.has_leftovers and not record.is_running:
                problems = sweep_abandoned(record.name, record.token)
                for problem in problems:
                    warn(problem)
                if not problems:
                    note(f"Cleared up after {record.name}.")
                is_clean &= not problems
        if not any(record.is_running for record in records):
            note("No deployment is running.")
            raise typer.Exit(0 if is_clean else 1)
    if not stop(client.find(name), at_once=timeout == 0, patience=timeout):
        raise typer.Exit(1)


def stop(record: "Record", *, at_once: bool, patience: float | None = None, quiet: bool = False) -> bool:
    """Returns whether all is gone."""
    from pdctl.runtime import client

    if record.is_running and not at_once:
        with suppress(OSError):  # a closed terminal
            note(f"Draining {record.name}; Ctrl-C stops it at once.")
    while True:
        try:
            problems = client.stop(record, at_once=at_once, patience=patience)
            break
        except KeyboardInterrupt:
            at_once = True
    for problem in problems:
        warn(problem)
    if not quiet:
        note(f"{record.name} is stopped.")
    return not problems
