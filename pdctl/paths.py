"""Where pdctl keeps things: under PDCTL_HOME if that is set, else in the XDG folders."""

import os
from pathlib import Path


def _folder(name: str, variable: str, default: str) -> Path:
    if home := os.environ.get("PDCTL_HOME"):
        return Path(home).expanduser().absolute() / name
    return Path(os.environ.get(variable) or Path.home() / default) / "pdctl"


def state_dir() -> Path:
    """Deployments' records and logs."""
    return _folder("state", "XDG_STATE_HOME", ".local/state")


def data_dir() -> Path:
    """Engine environments that `pdctl install` made."""
    return _folder("data", "XDG_DATA_HOME", ".local/share")


def cache_dir() -> Path:
    """What can be made again."""
    return _folder("cache", "XDG_CACHE_HOME", ".cache")
