"""Install the engine, or fetch its wheels for a machine without internet."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pdctl.engine.environment import Engine
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.install.check import check_environment
from pdctl.engine.install.indexes import configured_indexes, wheelhouse_indexes
from pdctl.engine.install.interpreter import Interpreter, choose_python
from pdctl.engine.install.receipt import satisfying_source, write_receipt
from pdctl.engine.install.recipe import COMMUNITY_NOTICE, Recipe, make_recipe
from pdctl.engine.install.request import Progress, Request, Source, check_request
from pdctl.engine.install.tools import ToolError, Tools
from pdctl.engine.install.workspace import publish, workspace
from pdctl.engine.locate import installed_dir
from pdctl.errors import PdctlError

_NETWORK_FIX = "Check the network and pip's index settings, or install offline with --wheelhouse DIR."


@dataclass(frozen=True)
class Installed:
    engine: Engine
    source: Source
    is_new: bool


def install(request: Request, progress: Progress, users: Sequence[str] = ()) -> Installed:
    """`users`: the running deployments whose engines would lose their files if it were replaced."""
    check_request(request)
    with workspace(progress) as scratch:
        if not request.force and (present := _present(request, progress)):
            return present
        if users:
            raise PdctlError(
                f"{' and '.join(users)} runs on the engine that this would replace",
                f"Run `pdctl down {users[0]}` first. To keep serving, install with another PDCTL_HOME, "
                "name that Python as engine.python, and run `pdctl reload`.",
            )
        environment = scratch / "engine"
        with explained(request):
            tools, python, recipe = _prepare(request, progress, scratch, environment, runs_here=True)
            progress.step(f"Installing the {recipe.source} build for Python {python.version}")
            install_wheels(recipe, tools, environment)
        progress.step("Loading vLLM's native ops")
        engine = check_environment(environment, progress)
        if request.platform == "cuda":
            _download_kernels(environment, tools)
        write_receipt(environment, request, recipe.source, engine)
        publish(environment, scratch)
    return Installed(inspect_engine(str(installed_dir() / "bin/python")), recipe.source, is_new=True)


def download_wheels(request: Request, target: Path, progress: Progress) -> Request:
    """Fills a wheelhouse for machines like this one. Returns the request that installs from it."""
    check_request(request)
    target.mkdir(parents=True, exist_ok=True)
    with workspace(progress) as scratch, explained(request):
        environment = scratch / "downloader"
        tools, python, recipe = _prepare(request, progress, scratch, environment, runs_here=False)
        progress.step(f"Downloading the {recipe.source} build for Python {python.version}")
        tools.uv("pip", "install", "--python", environment, "pip")  # uv has no download command
        for files in _requirements(recipe, tools):
            tools.pip(
                environment / "bin/python", "download", "--no-deps", "--dest", target.absolute(), *files
            )
    return replace(request, wheelhouse=target, source=recipe.source, python_version=python.version)


def _present(request: Request, progress: Progress) -> Installed | None:
    """The engine that is there, if it is the one asked for and still works."""
    folder = installed_dir()
    if not (folder / "bin/python").exists():
        return None
    try:
        source = satisfying_source(folder, request, inspect_engine(str(folder / "bin/python")))
        if not source:
            return None
        progress.step("Loading vLLM's native ops")
        engine = check_environment(folder, progress)
    except PdctlError as error:
        progress.warn(f"the installed engine will be made again: {error.message}")
        return None
    if source == "community":
        progress.warn(COMMUNITY_NOTICE)
    return Installed(engine, source, is_new=False)


def package_tools(request: Request, progress: Progress, scratch: Path) -> Tools:
    """With those of the configured package sources that answer."""
    configured = (
        wheelhouse_indexes(request.wheelhouse) if request.wheelhouse else configured_indexes(os.environ)
    )
    indexes = configured.reachable()
    if not (indexes.urls or indexes.find_links):
        raise PdctlError(
            "no package source works: " + ("; ".join(indexes.unreachable) or "none exists"), _NETWORK_FIX
        )
    for problem in indexes.unreachable:
        progress.warn(problem)
    return Tools(indexes, progress, scratch)


def _prepare(
    request: Request, progress: Progress, scratch: Path, environment: Path, *, runs_here: bool
) -> tuple[Tools, Interpreter, Recipe]:
    """Chooses the wheels, and makes an empty environment for them."""
    progress.step(f"Looking for vLLM {request.release} ({request.platform})")
    tools = package_tools(request, progress, scratch)
    python = choose_python(request, tools)
    recipe = make_recipe(request, python, tools, runs_here=runs_here)
    tools.uv(
        "venv", "--relocatable", "--no-project", "--prompt", "vllm", "--python", python.path, environment
    )
    return replace(tools, indexes=recipe.indexes), python, recipe


def install_wheels(recipe: Recipe, tools: Tools, environment: Path) -> None:
    # Without bytecode, an engine that may not write it takes twice as long to start.
    command = ("pip", "install", "--python", environment, "--no-deps", "--compile-bytecode")
    for files in _requirements(recipe, tools):
        tools.uv(*command, *files)


def _download_kernels(environment: Path, tools: Tools) -> None:
    """vLLM serves without FlashInfer's kernels, with another attention backend, so a failure only warns."""
    if not any(environment.glob("lib/*/site-packages/vllm/entrypoints/cli/download_kernels.py")):
        return
    problem = "this install is offline"
    if not tools.indexes.offline:
        tools.progress.step("Downloading FlashInfer's kernels, which take several GB")
        try:
            tools.vllm(environment, "download-kernels")
            return
        except ToolError as error:
            problem = error.message.rpartition("\n")[2]
    tools.progress.warn(
        f"FlashInfer's kernels are not installed: {problem}\n"
        "vLLM will compile them if it finds nvcc, or else do without FlashInfer. "
        "To add them, run this again with --force, with a GPU and the internet."
    )


def _requirements(recipe: Recipe, tools: Tools) -> Iterator[tuple[str, ...]]:
    """Apart, since hash checking is all or nothing."""
    if recipe.locked:
        yield "--require-hashes", "-r", tools.write("locked.txt", recipe.locked)
    if recipe.pins:
        yield "-r", tools.write("pins.txt", recipe.pins)


@contextmanager
def explained(request: Request) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        said = error.message.lower()
        if "no space left" in said or "quota exceeded" in said:
            fix = "Free 4 GB, or set PDCTL_HOME and UV_CACHE_DIR to folders on a larger disk."
        elif "hash mismatch" in said or "do not match the hashes" in said:
            fix = "A wheel is not the one that was pinned. Delete it, and fetch it from a source you trust."
        elif request.wheelhouse:
            fix = "Fill the wheelhouse on a machine of the same kind with `pdctl install --download-to DIR`."
        else:
            fix = _NETWORK_FIX
        raise PdctlError(f"the install failed, and nothing was changed: {error.message}", fix) from None
