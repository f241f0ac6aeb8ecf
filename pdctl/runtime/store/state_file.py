"""A deployment's folder: its lock, its logs, and the record of all that it made."""

import fcntl
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pdctl.errors import BadInputError, PdctlError
from pdctl.paths import state_dir
from pdctl.runtime.status import Status

VERSION = 1
_NAME = re.compile(r"\w[\w.-]*")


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
        with open(draft, "w", opener=private) as file:
            json.dump({"version": VERSION, **asdict(self)}, file, indent=1)
        draft.replace(path)

    def try_save(self) -> None:
        """For when a full disk must not stop the work."""
        with suppress(OSError):
            self.save()


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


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
            raise PdctlError(
                f"{path} was written by a newer pdctl (format {version})", "Upgrade pdctl to manage it."
            )
        return Record(**{**data, "status": Status.from_json(data["status"]), "owner": tuple(data["owner"])})
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise PdctlError(
            f"the record of {name} is damaged", f"If none of its engines is running, delete {path}."
        ) from None


def load_all() -> list[Record]:
    """Newest first. One unreadable record does not hide the others."""
    records = []
    for path in state_dir().glob("deployments/*/state.json"):
        with suppress(PdctlError):
            records.append(load(path.parent.name))
    return sorted(filter(None, records), key=lambda record: -record.status.started_at)


def take_lock(path: Path, patience: float) -> int | None:
    """A descriptor that holds the lock until every copy of it is closed."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = private(str(path), os.O_RDWR | os.O_CREAT)
    deadline = time.monotonic() + patience
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        if time.monotonic() >= deadline:
            os.close(descriptor)
            return None
        time.sleep(0.05)
