"""Find the Python of a vLLM environment."""

import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from pdctl.errors import BadInputError
from pdctl.paths import data_dir

# A script's `#!` line, or the `exec` line that installers write where the path is long or has a space.
_INTERPRETER = re.compile(
    r"""\A#!\s*(?:/usr/bin/env\s+)?(\S*python[\d.]*)(?:\s|\Z)|^'''exec' ["']?(.+?python[\d.]*)["' ]""",
    re.MULTILINE,
)


def installed_dir() -> Path:
    """The environment that `pdctl install` makes."""
    return data_dir() / "engine"


def find_python(explicit: str | None) -> str | None:
    """The one asked for, else PDCTL_PYTHON, else `pdctl install`'s, else ours or PATH's if it has vLLM."""
    if explicit:
        return _named(explicit, "--python or engine.python")
    if variable := os.environ.get("PDCTL_PYTHON"):
        return _named(variable, "PDCTL_PYTHON")
    installed = installed_dir() / "bin/python"
    if installed.exists():
        return str(installed)
    spec = find_spec("vllm")
    if spec and spec.origin:
        return sys.executable
    return _behind_vllm_command()


def _named(name: str, setting: str) -> str:
    # Links stay as they are: a virtual environment's python is a link out of it.
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    for candidate in (path, path / "bin/python"):
        if found := shutil.which(name if candidate == path and name.startswith(".") else candidate):
            return str(Path(found).absolute())
    raise BadInputError(
        f"the engine's Python, {name}, does not exist or can't be run",
        f"Set {setting} to the bin/python of a vLLM environment, or unset it and run `pdctl install`.",
    )


def _behind_vllm_command() -> str | None:
    command = shutil.which("vllm")
    if not command:
        return None
    with Path(command).open(errors="replace") as script:
        match = _INTERPRETER.search(script.read(4096))
    # A shim, such as pyenv's, names no Python, but has one beside it.
    return shutil.which(match[1] or match[2]) if match else shutil.which(Path(command).with_name("python"))
