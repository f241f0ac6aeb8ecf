"""A deployment's disk cache: the checks of its folder, and a record of it that outlasts the run."""

import json
import os
import shlex
import shutil
import stat
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pdctl.errors import BadInputError, PdctlError
from pdctl.plan.result import DiskCache, Plan
from pdctl.runtime.store.state_file import folder_of, private
from pdctl.units import format_size

VERSION = 1


@dataclass
class CacheRecord:
    """It keeps what earlier topologies had, since their blocks are there until they are cleared."""

    folders: list[str] = field(default_factory=list)  # the latest first
    limit_bytes: int | None = None  # None while the cache is off


def load_record(name: str) -> CacheRecord:
    path = _record_file(name)
    try:
        data = json.loads(path.read_bytes())
        if (version := data.pop("version")) > VERSION:
            raise PdctlError(f"{path} was written by a newer pdctl (format {version})", "Upgrade pdctl.")
        return CacheRecord(**data)
    except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):  # `up` writes it again
        return CacheRecord()


def prepare(plan: Plan) -> None:
    """For a start or a reload."""
    if cache := plan.disk_cache:
        check_folder(cache)
        Path(cache.path).mkdir(mode=0o700, parents=True, exist_ok=True)
    save_record(plan)


def save_record(plan: Plan) -> None:
    earlier = load_record(plan.name)
    record = CacheRecord(earlier.folders, None)
    if cache := plan.disk_cache:
        record = CacheRecord([*dict.fromkeys([cache.path, *earlier.folders])], cache.limit_bytes)
    if record != earlier:
        with open(draft := _record_file(plan.name).with_suffix(".tmp"), "w", opener=private) as file:
            json.dump({"version": VERSION, **asdict(record)}, file)
            file.flush()
            os.fsync(file)
        draft.replace(_record_file(plan.name))


def check_folder(cache: DiskCache) -> None:
    """It changes nothing. A disk that is merely full is no fault, since the cache then shrinks."""
    folder, other = Path(cache.path), "cache.path to another folder"
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    info, quoted = nearest.stat(), shlex.quote(cache.path)
    if not stat.S_ISDIR(info.st_mode):
        raise BadInputError(f"the disk cache needs a folder, and {nearest} is a file", f"Set {other}.")
    if nearest == folder and info.st_uid != os.geteuid():
        raise BadInputError(f"the disk cache's folder {folder} belongs to another user", f"Set {other}.")
    if nearest == folder and info.st_mode & 0o077:
        raise BadInputError(
            f"the disk cache's folder {folder} is open to other users, and KV is derived from prompts",
            f"Set cache.path to a new folder inside it, or run: chmod 700 {quoted}",
        )
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInputError(
            f"the disk cache can't be kept in {folder}, since {nearest} is not writable",
            f"Set {other}, or run: sudo install -d -m 700 -o {os.geteuid()} {quoted}",
        )
    if 0 < (total := shutil.disk_usage(nearest).total) < cache.limit_bytes:
        raise BadInputError(
            f"cache.disk is {format_size(cache.limit_bytes)}, and its disk has {format_size(total)}",
            f"Lower it, or set cache.path to a folder on a larger disk than that of {nearest}.",
        )


def _record_file(name: str) -> Path:
    return folder_of(name) / "cache.json"
