"""A deployment's folder: its lock, its logs, and the record of all that it made."""

import errno
import fcntl
import json
import os
import re
import shlex
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pdctl.errors import BadInputError, PdctlError
from pdctl.paths import state_dir
from pdctl.runtime.status import Status

# 2 added `origin` and keys to the status, and 3 each engine's `checkpoint` and counts, and the `traffic`.
# Earlier files get their defaults.
VERSION = 3
_RESERVED_BYTES = 32 * 1024
_NAME = re.compile(r"\w[\w.-]*")


class UnreadableError(PdctlError):
    """There is a state file, so there may be a deployment, but nothing is known of it."""


@dataclass(frozen=True)
class Origin:
    """What `up` was given, so that `restart` can start a failed deployment again."""

    folder: str  # the working one
    path: str | None
    model: str | None
    overrides: list[str]
    has_key_variable: bool  # the API key came from the environment


@dataclass
class Record:
    """Each thing is written down before it is made, so that it can be cleared after any crash."""

    status: Status
    token: str  # marks every process of this run
    boot_id: str
    owner: tuple[int, int]  # the pid and start tick of the process in charge
    ports: list[int] = field(default_factory=list)
    scratch: str | None = None  # sockets, and the engines' temporary files
    kv_dir: str | None = None
    made_dirs: list[str] = field(default_factory=list)  # parents first
    mounts: list[str] = field(default_factory=list)
    shared_files: list[str] = field(default_factory=list)  # that vLLM made in /dev/shm
    origin: Origin | None = None

    def __post_init__(self) -> None:
        self._saved_as: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def control_socket(self) -> Path:
        return Path(self.scratch or "", "control")

    @property
    def is_running(self) -> bool:
        return self.boot_id == boot_id() and identify(self.owner[0]) == self.owner

    @property
    def has_leftovers(self) -> bool:
        return bool(self.ports or self.scratch or self.mounts)

    def save(self) -> None:
        path = folder_of(self.name) / "state.json"
        draft = path.with_suffix(".tmp")
        data = json.dumps({"version": VERSION, **asdict(self)}, indent=1).encode()
        try:
            # The padding is room for a save on a full disk, which can only overwrite what is there.
            with open(draft, "wb", opener=private) as file:
                file.write(data.ljust(len(data) + _RESERVED_BYTES))
            draft.replace(path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(data) > path.stat().st_size:
                raise
            with open(path, "r+b", opener=private) as file:
                file.write(data.ljust(path.stat().st_size))
        self._saved_as = _stamp(path)

    def try_save(self) -> None:
        """For when a full disk must not stop the work."""
        with suppress(OSError):
            self.save()

    def is_saved(self) -> bool:
        """Whether the file is still as this process last wrote it."""
        return self._saved_as == _stamp(folder_of(self.name) / "state.json")


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        info = path.stat()
        return info.st_mtime_ns, info.st_size
    return None


def private(path: str, flags: int) -> int:
    """Opens a file for its folder's owner alone, even when root is at work there."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.geteuid() == 0 and os.fstat(descriptor).st_nlink == 1:
        with suppress(OSError):
            owner = Path(path).parent.stat()
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
    return descriptor


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def identify(pid: int) -> tuple[int, int] | None:
    """What tells a live process from a later one with its pid. Unlike a start time, it ignores the clock."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else (pid, int(fields[19]))


def folder_of(name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise BadInputError(f"{name!r} is not a deployment's name", "`pdctl status` lists the deployments.")
    return state_dir() / "deployments" / name


def load(name: str) -> Record | None:
    path = folder_of(name) / "state.json"
    try:
        data = json.loads(path.read_bytes())
        version = data.pop("version")
        if version > VERSION:
            raise UnreadableError(
                f"{path} was written by a newer pdctl (format {version})", "Upgrade pdctl to manage it."
            )
        origin = Origin(**data["origin"]) if data.get("origin") else None
        parts = {"status": Status.from_json(data["status"]), "owner": tuple(data["owner"]), "origin": origin}
        return Record(**{**data, **parts})
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UnreadableError(
            f"can't read the record of {name}, {path}: {error.strerror}",
            f"If root owns it, take it back: sudo chown -R {os.geteuid()} {shlex.quote(str(path.parent))}",
        ) from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UnreadableError(
            f"the record of {name} is damaged", f"If none of its engines is running, delete {path}."
        ) from None


def names() -> list[str]:
    return sorted(path.name for path in state_dir().glob("deployments/*") if _NAME.fullmatch(path.name))


def load_all() -> list[Record]:
    """Newest first. One unreadable record does not hide the others."""
    records = []
    for name in names():
        with suppress(UnreadableError):
            records.append(load(name))
    return sorted(filter(None, records), key=lambda record: -record.status.started_at)


def load_running() -> list[Record]:
    return [record for record in load_all() if record.is_running]


def lock_holders(name: str) -> list[int]:
    """The processes that have a deployment's lock open. That shows it running when its record can't."""
    lock, holders = os.path.realpath(folder_of(name) / "lock"), set()
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            if any(os.path.realpath(link) == lock for link in descriptors.iterdir()):
                holders.add(int(descriptors.parent.name))
    return sorted(holders - {os.getpid()})


def take_lock(path: Path, patience: float) -> int | None:
    """A descriptor that holds the lock until every copy of it is closed."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = private(str(path), os.O_RDWR | os.O_CREAT)
    except OSError as error:
        raise PdctlError(
            f"can't write to {path.parent}: {error.strerror}", "Set PDCTL_HOME to a folder of yours."
        ) from None
    deadline = time.monotonic() + patience
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        if time.monotonic() >= deadline:
            os.close(descriptor)
            return None
        time.sleep(0.05)
