"""The private folder that holds pools and leases."""

import os
import re
import secrets
import stat
from pathlib import Path

_NAME = re.compile(r"[0-9a-f]{32}")


class TransferError(Exception):
    """This KV can't be loaded safely, so decode must compute it."""


def new_name() -> str:
    return secrets.token_hex(16)


def file_in(folder: Path, name: object, suffix: str) -> Path:
    """Names come from requests, so nothing but our own random ones may become a path."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise TransferError("the handle is malformed")
    return folder / f"{name}{suffix}"


def open_private(path: Path | str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)


def ensure_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise PermissionError(f"{folder} must be a folder of this user's, with mode 700")
