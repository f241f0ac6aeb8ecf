"""The `pdctl` command.

Each command's module defines `command`, a function or a Typer group, and imports the packages that do
its work inside it, so that `--help` stays quick.
"""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from pdctl import __version__
from pdctl.cli.output import say
from pdctl.errors import PdctlError

COMMANDS = (
    *("install", "detect", "init", "plan"),
    *("up", "status", "top", "logs", "usage", "restart", "reload", "down", "keys", "cache"),
    *("doctor", "bench", "tune", "proxy", "export"),
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"pdctl {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run prefill/decode-disaggregated vLLM from one topology file.

    \b
    Example:
      pdctl install --allow-community
      pdctl up --topology two-socket.yaml
    """


def build_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        command = import_module(f"pdctl.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a locale may lack what a log or a name holds
    # Building every command's options takes longer than some commands do.
    named = [word for word in sys.argv[1:2] if word in COMMANDS]
    try:
        try:
            build_app(named or COMMANDS)(prog_name="pdctl")
        finally:
            sys.stdout.flush()
    except PdctlError as error:
        say(f"error: {error.message}", "red", stderr=True)
        if error.fix:
            say(f"fix: {error.fix}", stderr=True)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        # Python flushes stdout once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        say(f"error: {error}", "red", stderr=True)
        sys.exit(1)
