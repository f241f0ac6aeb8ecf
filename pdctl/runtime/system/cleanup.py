"""Take back all that a record lists. The supervisor, its janitor, `up` and `down` all end here."""

import os
import sys

from pdctl.runtime.store.state_file import Record, boot_id, folder_of, load, take_lock
from pdctl.runtime.system import processes, storage


def sweep(record: Record) -> list[str]:
    """The caller holds the deployment's lock. Returns what could not be taken back."""
    survivors = processes.end(record.token)
    if record.boot_id == boot_id():  # after a reboot, files of these names are someone else's
        processes.remove_files(record.shared_files)
    problems = [f"process {process.pid} does not die" for process in survivors] + storage.release(record)
    record.shared_files, record.ports = [], []
    status = record.status
    if status.state != "failed":
        status.state = "stopped"
    status.pid = status.proxy.pid = None
    for instance in status.instances:
        instance.pid, instance.phase = None, ""
        if instance.state != "failed":
            instance.state = "stopped"
    record.try_save()
    return problems


def sweep_abandoned(name: str, token: str | None = None) -> list[str]:
    """Clear up after a run that is over, unless another has taken its place."""
    lock = take_lock(folder_of(name) / "lock", patience=30)
    if lock is None:
        return [f"another pdctl is working on {name}"]
    try:
        record = load(name)
        return sweep(record) if record and token in (None, record.token) else []
    finally:
        os.close(lock)


def _janitor(name: str, token: str) -> None:
    """Wait for the supervisor's end of our input to close, as it does even after SIGKILL."""
    sys.stdin.read()
    try:
        # Under the lock: a `down` that swept meanwhile would miss the dying, and take their files as in use.
        sweep_abandoned(name, token)
    finally:
        processes.end(token)  # even where the record is lost


if __name__ == "__main__":
    _janitor(*sys.argv[1:])
