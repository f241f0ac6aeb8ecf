"""The init container: copies what engines need from pdctl's image into a volume that they share.

python -m pdctl.export.stage FOLDER [--nixl-plugin]
"""

import argparse
import shutil
from pathlib import Path

from pdctl import __version__
from pdctl.engine.connector_copy import install_connector
from pdctl.plan.placement import teams

LAUNCHER = "pdctl_launch.py"
HOOKS = "pdctl_hooks.py"
_PLUGIN = "pdctl_nixl_plugin"
_SOURCE = Path(__file__).parent / "in_image"


def stage(target: Path, *, nixl_plugin: bool) -> None:
    install_connector(target)
    for name in (LAUNCHER, HOOKS):
        shutil.copyfile(_SOURCE / name, target / name)
    shutil.copyfile(teams.__file__, target / "pdctl_teams.py")
    if nixl_plugin:
        shutil.copyfile(_SOURCE / f"{_PLUGIN}.py", target / f"{_PLUGIN}.py")
        # vLLM finds plugins by entry point, in any folder on its path.
        record = target / f"{_PLUGIN}-{__version__}.dist-info"
        record.mkdir(exist_ok=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: {__version__}\n")
        (record / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{_PLUGIN} = {_PLUGIN}:register\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nixl-plugin", action="store_true")
    options = parser.parse_args()
    stage(options.folder, nixl_plugin=options.nixl_plugin)
