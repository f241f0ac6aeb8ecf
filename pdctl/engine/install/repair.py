"""Put packages of the installed engine back as its receipt lists them, on a copy that may then replace it."""

import base64
import csv
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pdctl.engine.environment import Engine
from pdctl.engine.install.check import lend_libnuma
from pdctl.engine.install.indexes import Indexes
from pdctl.engine.install.installer import explained, install_wheels, package_tools
from pdctl.engine.install.interpreter import choose_python
from pdctl.engine.install.recipe import Recipe, make_recipe
from pdctl.engine.install.request import Progress, Request
from pdctl.engine.install.tools import Tools
from pdctl.engine.locate import installed_dir
from pdctl.errors import PdctlError

EDITS = "edited"  # the folder in the engine that keeps what a repair overwrote
_Records = dict[str, dict[str, tuple[str, str]]]  # by package and file: the hash and the size, if listed


@dataclass(frozen=True)
class Repair:
    remove: Mapping[str, str]  # name: version. These are installed now.
    install: Mapping[str, str]  # and these are in the receipt
    edited: tuple[str, ...] = ()  # files of those packages that somebody has changed
    lends_libnuma: bool = False

    def __bool__(self) -> bool:
        return bool(self.remove or self.install or self.lends_libnuma)


def plan_repair(
    engine: Engine, listed: Mapping[str, str], suspects: Collection[str], *, spares_edits: bool = False
) -> Repair:
    """Restores the packages whose files are damaged. One that was added or changed stays, unless suspect."""
    records = _records(engine)
    remove = {name for name in suspects if name in engine.packages and name not in listed}
    # Where two wheels bring one file, either one's is right.
    sound = {
        path
        for name in listed
        for path, (_, size) in records.get(name, {}).items()
        if _is_sound(path, "" if spares_edits and _is_editable(path) else size)
    }
    sound -= {path for name in remove for path in records.get(name, ())}
    install = {
        name: version
        for name, version in listed.items()
        if name not in records
        or not sound.issuperset(records[name])
        or (name in suspects and engine.packages[name] != version)
    }
    present = [name for name in sorted({*remove, *install}) if name in engine.packages]
    return Repair({name: engine.packages[name] for name in present}, install, _edited(present, records))


def _records(engine: Engine) -> _Records:
    """Bytecode comes and goes, and is left out."""
    records = {}
    for site in engine.site_dirs:
        for record in Path(site).glob("*.dist-info/RECORD"):
            rows = csv.reader(record.read_text(encoding="utf-8", errors="replace").splitlines())
            files = {
                f"{site}/{row[0]}": (row[1], row[2])
                for row in rows
                if len(row) == 3 and not row[0].endswith(".pyc")
            }
            records[str(canonicalize_name(record.parent.name.partition("-")[0]))] = files
    return records


def _is_sound(path: str, size: str) -> bool:
    try:
        return size in (str(Path(path).stat().st_size), "")
    except OSError:
        return False


def _is_editable(path: str) -> bool:
    return path.endswith((".py", ".json", ".jinja", ".yaml", ".h", ".cuh", ".cu", ".cpp"))


def _edited(names: Collection[str], records: _Records) -> tuple[str, ...]:
    """By hash, since an edit may keep the size."""

    def is_edited(path: str) -> bool:
        listed = {files[path][0] for files in records.values() if path in files}
        digest = base64.urlsafe_b64encode(hashlib.sha256(Path(path).read_bytes()).digest())
        return listed.isdisjoint(["", f"sha256={digest.decode().rstrip('=')}"])

    paths = sorted({path for name in names for path in records.get(name, ()) if _is_editable(path)})
    return tuple(path for path in paths if Path(path).is_file() and is_edited(path))


def repaired_copy(
    repair: Repair, engine: Engine, request: Request, progress: Progress, scratch: Path
) -> Path:
    """Its files are hard links to the engine's, so here they are only unlinked or replaced, never written."""
    copy = scratch / "engine"
    _link_engine(copy)
    if repair.edited:
        (copy / EDITS).mkdir(exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix="", dir=copy / EDITS))  # an earlier repair's stay too
        for path in map(Path, repair.edited):
            target = kept / os.path.normpath(path).rpartition("/site-packages/")[2].lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, target)
    with explained(request):
        if repair.remove:
            Tools(Indexes(), progress, scratch).uv("pip", "uninstall", "--python", copy, *repair.remove)
        if repair.install:
            _add_wheels(repair.install, copy, request, package_tools(request, progress, scratch))
    if repair.lends_libnuma:
        lend_libnuma(copy, engine)
    return copy


def _link_engine(copy: Path) -> None:
    try:
        shutil.copytree(installed_dir(), copy, symlinks=True, copy_function=os.link)
    except shutil.Error as error:  # it lists every file
        raise PdctlError(
            f"the engine can't be copied with hard links: {error.args[0][0][-1]}",
            "Run `pdctl install --force`, which makes a new one.",
        ) from None
    # What is deleted or replaced under such a link is no copy.
    for folder, names, _ in os.walk(copy):
        for link in (Path(folder, name) for name in names):
            if link.is_symlink() and not link.resolve().is_relative_to(copy.resolve()):
                raise PdctlError(
                    f"{link.relative_to(copy)} links to {link.resolve()}, which this could change",
                    "Remove the link, or mend the engine by hand.",
                )


def _add_wheels(wanted: Mapping[str, str], copy: Path, request: Request, tools: Tools) -> None:
    """By way of an empty environment, since an installer may write through a link that is in its way."""
    tools.progress.step(f"Installing {', '.join(wanted)}")
    recipe, fresh = _recipe(wanted, request, tools), tools.scratch / "wheels"
    tools.uv("venv", "--relocatable", "--no-project", "--python", copy / "bin/python", fresh)
    own = set(fresh.rglob("*"))
    install_wheels(recipe, replace(tools, indexes=recipe.indexes), fresh)
    for file in [path for path in fresh.rglob("*") if path not in own and path.is_file()]:
        target = copy / file.relative_to(fresh)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def _recipe(wanted: Mapping[str, str], request: Request, tools: Tools) -> Recipe:
    """The receipt's versions, from where an install takes them, and with the lock's hashes."""
    pins = {name: f"{name}=={version}" for name, version in wanted.items()}
    indexes, locked = tools.indexes, []
    if any("+" in version for version in wanted.values()):  # PyPI has no such builds
        whole = make_recipe(request, choose_python(request, tools), tools, runs_here=True)
        by_address = {Requirement(pin).name: pin for pin in whole.pins if " @ " in pin}
        indexes, pins = whole.indexes, {name: by_address.get(name, pin) for name, pin in pins.items()}
    if request.source == "community":
        entries = re.split(r"\n(?=\w)", request.lock.read_text())
        for name in [name for name, version in wanted.items() if "+" not in version]:
            pin = pins.pop(name)
            if not (own := [entry for entry in entries if entry.startswith(f"{pin} ")]):
                raise PdctlError(f"this pdctl has no hash for {pin}", "Run `pdctl install` again.")
            locked += own
    return Recipe(request.sources[0], indexes, tuple(pins.values()), tuple(locked))
