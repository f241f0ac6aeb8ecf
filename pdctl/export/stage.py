"""The init container: copies what engines need from pdctl's image into a volume that they share.

python -m pdctl.export.stage FOLDER [--nixl-plugin]
"""

import argparse
import shutil
from pathlib import Path

from pdctl.engine.connector_copy import install_connector, register_plugin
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
        register_plugin(target, _PLUGIN)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nixl-plugin", action="store_true")
    options = parser.parse_args()
    stage(options.folder, nixl_plugin=options.nixl_plugin)
