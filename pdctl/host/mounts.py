"""The mount table, and how much room each tmpfs has."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pdctl.host import sysfs
from pdctl.host.machine import Filesystem


@dataclass(frozen=True)
class MountEntry:
    path: str
    type: str
    options: tuple[str, ...]
    subtree: str = "/"  # the part of the filesystem that shows at `path`


def read_mounts(root: Path) -> list[MountEntry]:
    mounts = []
    for line in sysfs.read(root / "proc/self/mountinfo").split("\n"):
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        if len(before) >= 6 and len(after) >= 3:
            mounts.append(
                MountEntry(_unescape(before[4]), after[0], tuple(after[2].split(",")), _unescape(before[3]))
            )
    if mounts:
        return mounts
    table = sysfs.read(root / "proc/mounts") or sysfs.read(root / "proc/self/mounts")
    rows = (line.split(" ") for line in table.split("\n"))
    return [MountEntry(_unescape(row[1]), row[2], tuple(row[3].split(","))) for row in rows if len(row) >= 4]


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def filesystems(mounts: list[MountEntry], memory_bytes: int, *, live: bool) -> tuple[Filesystem, ...]:
    return tuple(
        _tmpfs(mount, memory_bytes, live=live)
        if mount.type == "tmpfs"
        else Filesystem(mount.path, mount.type)
        for mount in mounts
    )


def _tmpfs(mount: MountEntry, memory_bytes: int, *, live: bool) -> Filesystem:
    if live:
        with suppress(OSError):
            usage = shutil.disk_usage(mount.path)
            if usage.total:
                return Filesystem(mount.path, "tmpfs", usage.total, usage.free)
    size = memory_bytes // 2  # the kernel's default
    for option in mount.options:
        if match := re.fullmatch(r"size=([0-9]{1,20})([kmg%]?)", option.lower()):
            unit = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "%": memory_bytes // 100}[match[2]]
            size = int(match[1]) * unit or memory_bytes  # 0 means no limit
    return Filesystem(mount.path, "tmpfs", size or None, size or None)
