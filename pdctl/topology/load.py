"""Find a topology file, read it, and apply the command line's overrides."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from pdctl.errors import BadInputError
from pdctl.text import decode
from pdctl.topology.binding import Cursor, Written
from pdctl.topology.document import Node, Place, parse
from pdctl.topology.messages import all_at_once, explain
from pdctl.topology.overrides import nest, parse_override
from pdctl.topology.proxy_keys import FILE_KEYS
from pdctl.topology.schema import VERSION, Topology, name_from
from pdctl.topology.script_settings import adopt_script_settings
from pdctl.topology.spelling import fold, nearest

MAX_FILE_BYTES = 1_000_000


def shipped_configs() -> list[Path]:
    """The configs inside the installed package, or beside it in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return sorted(folder.glob("*.yaml"))


def locate(reference: str) -> Path:
    """The file at `reference`, or else the shipped config of that name."""
    path = _expand_home(reference)
    if path.exists() and not path.is_dir():
        return path
    shipped = {config.stem: config for config in shipped_configs()}
    name = re.sub(r"^configs/|\.ya?ml$", "", reference)
    if name in shipped:
        return shipped[name]
    if path.is_dir():
        raise BadInputError(
            f"{reference!r} is a folder, not a topology file", "For a model's folder, use --model."
        )
    guess = nearest(reference, [*map(str, sorted(path.parent.glob("*.y*ml"))), *shipped])
    raise BadInputError(
        f"{reference}: no such file or shipped config",
        (f"Did you mean {guess}? " if guess else "") + f"Shipped configs: {', '.join(shipped)}.",
    )


def load_topology(
    reference: str | None,
    model: str | None = None,
    overrides: Sequence[str] = (),
    python: str | None = None,
    *,
    content: bytes | None = None,  # read in place of the file's own
) -> Topology:
    """A file's or shipped config's topology (all defaults for None), under --model, --set and --python."""
    documents = []
    origin = Place("the command line")
    if reference is not None:
        path, text = _read(reference, content)
        origin = Place(str(path))
        documents.append(parse(text, Place(str(path), 1, path.parent)))
    documents += map(parse_override, overrides)
    if model is not None:
        documents.append(nest(["model"], Node(Place("--model"), model, quoted=True)))
    if python:
        documents.append(nest(["engine", "python"], Node(Place("--python"), python, quoted=True)))

    for document in documents:
        _check_version(document)
    at = Cursor(Topology)
    faults: list[BadInputError] = []
    data = Topology.read(Written(tuple(documents), at), faults)
    if "model" in data:
        data["model"] = _model_reference(data["model"], at.places[("model",)].folder)
    elif not faults:  # else the model may be in what could not be read
        faults.append(_no_model(reference, origin))
    stem = Path(data.get("model", "")).name.lower() if reference is None else path.stem
    try:
        topology = Topology.model_validate({"name": name_from(stem), **data}, context={"faults": faults})
    except ValidationError as error:
        findings = (each for each in error.errors() if (each["type"], each["loc"]) != ("missing", ("model",)))
        faults += (explain(finding, at, origin) for finding in findings)
    if faults:
        raise all_at_once(faults, origin)
    return adopt_script_settings(_with_absolute_paths(topology, at))


def _no_model(reference: str | None, origin: Place) -> BadInputError:
    if reference is None:
        return BadInputError("there is no topology and no model", "Pass --topology FILE or --model MODEL.")
    return origin.error("`model` is missing", "Add a line such as `model: Qwen/Qwen3-8B`, or pass --model.")


def _check_version(document: Node) -> None:
    """Before all else, since a newer file's keys would only look like mistakes."""
    for pair in document.value if isinstance(document.value, tuple) else ():
        text = pair.node.value
        number = isinstance(text, str) and fold(pair.key) == "version" and re.fullmatch(r"\d{1,9}", text)
        if number and int(number[0]) > VERSION:
            raise pair.place.error(
                f"this is a version {text} topology, and this pdctl reads version {VERSION}",
                f"Upgrade pdctl, or write `version: {VERSION}`.",
            )


def _read(reference: str, content: bytes | None) -> tuple[Path, str]:
    try:
        path = locate(reference)
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1) if content is None else content
    except OSError as error:
        raise BadInputError(
            f"cannot read {reference}: {error.strerror}", "Check the path and its mode."
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise BadInputError(
            f"{path} is over 1 MB", "A topology is a few dozen lines: check that this is the right file."
        )
    # Text copied from a web page often has zero-width and no-break spaces.
    text = re.sub("[\u200b\u2060\ufeff]", "", decode(content))
    return path, re.sub(r"(?m)(?:^|(?<=:))[ \xa0]+", lambda match: " " * len(match[0]), text)


def _model_reference(model: str, folder: Path) -> str:
    """A folder's absolute path, or a name on the hub."""
    places = [_absolute(model, folder), _absolute(model, Path())] if model else []
    found = next(filter(os.path.isdir, places), None)
    if found or model.startswith(("/", "./", "../", "~")):
        return found or places[0]
    return re.sub(r"^https://huggingface\.co/([^/]+/[^/]+)/?$", r"\1", model)


def _with_absolute_paths(topology: Topology, at: Cursor) -> Topology:
    """They start at the file's folder, or for an option at the working folder."""
    for name, key in (("engine", "python"), ("cache", "path"), *(("proxy", key) for key in FILE_KEYS)):
        section = getattr(topology, name)
        text = getattr(section, key)
        if text and (key != "python" or "/" in text):  # a bare `python3` is looked up on PATH
            section = section.model_copy(update={key: _absolute(text, at.places[(name, key)].folder)})
            topology = topology.model_copy(update={name: section})
    if path := topology.cache.path:  # a link may lead to another kind of filesystem, and has its own mode
        cache = topology.cache.model_copy(update={"path": os.path.realpath(path)})
        topology = topology.model_copy(update={"cache": cache})
    return topology


def _absolute(text: str, folder: Path) -> str:
    # Links stay as they are: a virtual environment's python is one.
    return os.path.normpath((folder / _expand_home(text)).absolute())


def _expand_home(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        return Path(text)
