"""Printing. Results go to stdout and all else to stderr, and no text is read as markup."""

import json
import platform
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from pdctl.errors import PdctlError
from pdctl.text import printable

if TYPE_CHECKING:
    from rich.console import Console


@cache
def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    """One line, never wrapped by us, so that a command in it can be pasted."""
    console(stderr=stderr).print(printable(text), style=style, soft_wrap=True)


def note(text: str) -> None:
    say(text, stderr=True)


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow", stderr=True)


def print_json(document: Any) -> None:
    json.dump(document, sys.stdout, indent=2)
    print()


def require_linux(command: str) -> None:
    if platform.system() != "Linux":
        raise PdctlError(
            f"`pdctl {command}` needs Linux", "`pdctl doctor FILE` and `pdctl export` work on this system."
        )
