"""The connector as a package of its own, so that the engine's environment stays unchanged."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from pdctl import __version__
from pdctl.paths import data_dir

PACKAGE = "pdctl_connector"
_SOURCE = Path(__file__).parent.parent / "connector"


def connector_dir() -> Path:
    """Named by its content, so that upgrading pdctl never changes code under a running engine."""
    digest = hashlib.sha256()
    for path in sorted(_SOURCE.glob("*.py")):
        digest.update(path.name.encode() + path.read_bytes())
    return data_dir() / "connectors" / digest.hexdigest()[:16]


def install_connector(target: Path | None = None) -> Path:
    """Copy the package into `target`, the folder for the engine's PYTHONPATH."""
    target = target or connector_dir()
    package = target / PACKAGE
    if not package.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for plugin in ("loopback", "seeds"):
            register_plugin(target, f"{PACKAGE}.{plugin}")
        with tempfile.TemporaryDirectory(dir=target) as staging:
            copy = shutil.copytree(
                _SOURCE, Path(staging, PACKAGE), ignore=shutil.ignore_patterns("__pycache__")
            )
            try:
                Path(copy).rename(package)
            except OSError:
                if not package.is_dir():  # else another `up` was quicker
                    raise
    return target


def register_plugin(folder: Path, module: str) -> None:
    """vLLM finds plugins by entry point, in any folder on its path, and calls this module's `register`."""
    name = module.replace(".", "_")
    record = folder / f"{name}-{__version__}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {__version__}\n")
    (record / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{name} = {module}:register\n")
