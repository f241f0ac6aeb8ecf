"""Find or fetch a Python that vLLM supports."""

import json
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pdctl.engine.install.request import Request
from pdctl.engine.install.tools import ToolError, Tools
from pdctl.errors import PdctlError
from pdctl.paths import data_dir

_FETCHED = "3.12"  # the one that vLLM's own documentation uses


@dataclass(frozen=True)
class Interpreter:
    version: str  # such as 3.12
    path: str


def choose_python(request: Request, tools: Tools) -> Interpreter:
    wanted = request.pythons
    # A torch wheel at hand fits one Python only.
    with_wheels = [version for version in wanted if _has_torch_wheel(tools.indexes.folders, version)]
    if tools.indexes.offline:
        wanted = with_wheels or wanted
    for acceptable in filter(None, (with_wheels, wanted)):
        if found := next((python for python in _installed(tools) if python.version in acceptable), None):
            return found
    version = _FETCHED if _FETCHED in (with_wheels or wanted) else (with_wheels or wanted)[0]
    try:
        return _fetch(version, tools)
    except PdctlError as error:
        needs = (
            "the wheels need" if tools.indexes.offline and with_wheels else f"vLLM {request.release} needs"
        )
        older = ", or take --vllm-version 0.27.1, which runs on 3.10" if sys.version_info < (3, 11) else ""
        raise PdctlError(
            f"{needs} Python {' or '.join(wanted)}, which is absent and can't be fetched: {error.message}",
            f"Install Python {version} (it needs neither pip nor venv){older}.",
        ) from None


def _has_torch_wheel(folders: list[Path], version: str) -> bool:
    pattern = f"torch-*-cp{version.replace('.', '')}-*{platform.machine()}.whl"
    return any(any(folder.glob(pattern)) for folder in folders)


def _installed(tools: Tools) -> Iterator[Interpreter]:
    """The cheapest to find first. vLLM's wheels fit only CPython with the GIL."""
    if sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
        yield Interpreter("{}.{}".format(*sys.version_info), sys.executable)
    yield from _in_folder(data_dir() / "python")
    for entry in json.loads(tools.uv("python", "list", "--only-installed", "--output-format", "json")):
        # A shim stands for another Python in each folder.
        if (entry["implementation"], entry["variant"]) == ("cpython", "default") and "/shims/" not in entry[
            "path"
        ]:
            yield Interpreter("{major}.{minor}".format(**entry["version_parts"]), entry["path"])
    yield from _in_folder(Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv", "versions"))


def _in_folder(folder: Path) -> Iterator[Interpreter]:
    """Of a folder like pyenv's (3.12.1) or uv's (cpython-3.12.1-linux-x86_64-gnu)."""
    for python in sorted(folder.glob("*/bin/python3")):
        if match := re.fullmatch(r"(?:cpython-)?(3\.\d+)\.\d+(-linux-.*)?", python.parent.parent.name):
            yield Interpreter(match[1], str(python))


def _fetch(version: str, tools: Tools) -> Interpreter:
    if tools.indexes.offline:
        raise PdctlError("this install is offline")
    if os.environ.get("UV_PYTHON_DOWNLOADS") == "never":
        raise PdctlError("UV_PYTHON_DOWNLOADS is `never`")
    tools.progress.step(f"Fetching Python {version}")
    offers = tools.uv("python", "list", f"cpython{version}", "--only-downloads", "--output-format", "json")
    for offer in json.loads(offers)[:1]:
        if problem := tools.indexes.problem_with(offer["url"], must_exist=True):
            raise PdctlError(problem)
    tools.uv("python", "install", "--no-bin", version)
    for python in _in_folder(data_dir() / "python"):
        if python.version == version:
            return python
    raise ToolError(f"uv put no Python {version} into {data_dir() / 'python'}")
