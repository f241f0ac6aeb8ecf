"""A run's own virtual environment, with pdctl and its dependencies as they were at `up`.

The supervisor runs in it, and so does all that it starts with `sys.executable`. So `pip install -U` replaces
no file that a running deployment reads.
"""

import os
import shutil
import sys
import sysconfig
import venv
from contextlib import suppress
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement

from pdctl.errors import PdctlError
from pdctl.topology.load import shipped_configs

_PACKAGE = Path(__file__).parents[2]
# No supervisor or proxy imports these, and they are most of the files.
_LEFT_OUT = ("jinja2", "matplotlib", "numpy", "python-dateutil", "rich", "textual", "typer", "uv")


def create(folder: Path) -> Path:
    """Returns its Python."""
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    # It comes before PYTHONPATH and the working folder. Ours come last, for what pip did not install.
    startup = (
        f"import site, sys; sys.path.insert(0, {str(site)!a}); import pdctl; "
        f"list(map(site.addsitedir, {sys.path[1:]!a}))\n"
    )
    try:
        folder.mkdir(mode=0o700, parents=True)
        venv.create(folder, symlinks=True)
        # An editor may write into a checkout's files, so pdctl's own are not linked.
        shutil.copytree(_PACKAGE, site / "pdctl", ignore=shutil.ignore_patterns("locks"))
        (site / "pdctl/configs").mkdir(exist_ok=True)
        for config in shipped_configs():
            shutil.copy(config, site / "pdctl/configs")
        for source in _installed_paths():
            if source.is_dir():
                shutil.copytree(source, site / source.name, copy_function=_link, dirs_exist_ok=True)
            elif source.exists():
                _link(str(source), str(site / source.name))
        (site / "pdctl.pth").write_text(startup)
    except (OSError, ValueError) as error:
        raise PdctlError(
            f"can't copy pdctl to {folder}: {str(error)[:300]}", "Make room there, or set PDCTL_HOME."
        ) from None
    return folder / "bin/python"


def _installed_paths() -> set[Path]:
    """The top-level files and folders of all that pdctl requires."""
    found: dict[str, Distribution] = {}
    wanted = ["pdctl"]
    while wanted:
        if (name := wanted.pop()) not in found and name not in _LEFT_OUT:
            with suppress(PackageNotFoundError):
                found[name] = distribution(name)
                needs = [Requirement(line) for line in found[name].requires or () if "extra ==" not in line]
                wanted += [each.name for each in needs if not each.marker or each.marker.evaluate()]
    found.pop("pdctl", None)
    return {
        Path(str(package.locate_file(top)))
        for package in found.values()
        for top in {
            line.split("/")[0].split(",")[0] for line in (package.read_text("RECORD") or "").splitlines()
        }
        if top not in ("", "..", "__pycache__")
    }


def _link(source: str, target: str) -> None:
    """Installers replace a file, and never write into it. So a hard link is as good as a copy."""
    try:
        os.link(source, target)
    except FileExistsError:  # packages may share a folder
        pass
    except OSError:
        shutil.copy2(source, target)
