"""Find deployments, and talk to their supervisors. It imports little, so that `status` is quick."""

import json
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from pdctl.errors import BadInputError, PdctlError
from pdctl.runtime.status import Status
from pdctl.runtime.store.state_file import (
    Record,
    UnreadableError,
    folder_of,
    load,
    load_all,
    load_running,
    lock_holders,
    names,
)

if TYPE_CHECKING:
    from pdctl.topology.schema import Topology

_ANSWER_SECONDS = 10.0
_REPAIR_SECONDS = 3.0  # a supervisor soon puts back a state file or a socket that was taken from it


class UnreachableError(PdctlError):
    """The supervisor does not answer."""


def known_records() -> list[Record]:
    """Newest first. Raises where a record can't be read although its deployment may be running."""
    for name in names():
        try:
            _load_patiently(name)
        except UnreadableError:
            if lock_holders(name) or not os.access(folder_of(name), os.R_OK):
                raise
    return load_all()


def find(name: str | None) -> Record:
    """The named deployment; else the one that runs; else the one that ran last."""
    if name is not None and (record := _load_patiently(name)):
        return record
    records = known_records()
    running = [record for record in records if record.is_running]
    if name is not None:
        known = ", ".join(record.name for record in running or records)
        raise BadInputError(
            f"there is no deployment named {name}",
            f"Choose one of: {known}." if known else "Start one with `pdctl up --topology FILE`.",
        )
    if len(running) > 1:
        names = ", ".join(sorted(record.name for record in running))
        raise BadInputError("several deployments are running", f"Name one of: {names}.")
    if not records:
        raise PdctlError("no deployment is running", "Start one with `pdctl up --topology two-socket.yaml`.")
    return (running or records)[0]


def find_running(name: str | None) -> Record:
    record = find(name)
    if not record.is_running:
        raise PdctlError(f"{record.name} is not running", "Start it with `pdctl up --topology FILE`.")
    return record


def find_target(target: str | None, name: str | None) -> tuple[Record, str | None]:
    """The deployment and instance that a command means by its one argument, which may name either."""
    if name is None and target in names():
        return find(target), None
    return find(name), target


def find_status(name: str | None) -> Status:
    return status_of(find_running(name))


def running_statuses() -> list[Status]:
    return list(map(status_of, load_running()))


def status_of(record: Record) -> Status:
    with suppress(UnreachableError):
        if record.is_running:
            return ask(record, "status", timeout=_ANSWER_SECONDS)
    with suppress(UnreadableError):
        record = load(record.name) or record
    status = record.status
    if record.is_running:
        if status.state in ("ready", "degraded"):
            status.state, status.error = "degraded", "the supervisor does not answer"
    elif status.state not in ("stopped", "failed"):
        status.state, status.error = "failed", "the supervisor ended without stopping the deployment"
        status.fix = f"`pdctl down {record.name}` clears what is left."
        for instance in status.instances:
            instance.state, instance.pid = "stopped", None
    return status


def ask(
    record: Record,
    command: str,
    report: Callable[[str], None] = lambda _: None,
    timeout: float | None = None,
    **arguments: Any,
) -> Status:
    return Status.from_json(converse(record, command, report, timeout, **arguments)["status"])


def converse(
    record: Record,
    command: str,
    report: Callable[[str], None] = lambda _: None,
    timeout: float | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """The supervisor's whole answer: the status, and whatever the command adds to it."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as line:
        line.settimeout(timeout)
        deadline = time.monotonic() + _REPAIR_SECONDS
        while not record.control_socket.exists() and record.is_running and time.monotonic() < deadline:
            time.sleep(0.05)
        line.connect(str(record.control_socket))
        line.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
        for message in map(json.loads, line.makefile("rb")):
            if "progress" in message:
                report(message["progress"])
            elif "status" in message:
                return dict(message)
            else:
                kind = BadInputError if message["exit_code"] == BadInputError.exit_code else PdctlError
                raise kind(message["error"], message["fix"])
    raise UnreachableError(f"the supervisor of {record.name} does not answer", "See `pdctl status`.")


def follow(record: Record, interval: float = 0.25) -> Iterator[Status]:
    """The status again and again; the last one is from after the supervisor's end."""
    while record.is_running:
        yield status_of(record)
        time.sleep(interval)
    yield status_of(record)


def wait_until_ready(record: Record, show: Callable[[Status], None] = lambda _: None) -> Status:
    for status in follow(record):
        show(status)
        if status.state in ("ready", "degraded"):
            return status
    raise PdctlError(status.error or f"{record.name} was stopped while starting", status.fix)


def request_stop(record: Record, *, at_once: bool = False) -> None:
    try:
        ask(record, "stop", timeout=_ANSWER_SECONDS, at_once=at_once)
    except UnreachableError:
        # Not up yet, or frozen. If it does not heed this either, `stop` ends it.
        _signal_owner(record, signal.SIGTERM)


def stop(record: Record, *, at_once: bool = False, patience: float | None = None) -> list[str]:
    """Drain for `patience` at most, and return when all is gone. Returns what could not be taken back."""
    from pdctl.runtime.system.cleanup import sweep_abandoned

    if record.is_running:
        request_stop(record, at_once=at_once)
    started = heard = time.monotonic()
    while record.is_running:
        if patience is not None and time.monotonic() - started > patience:
            patience = None
            request_stop(record, at_once=True)
        with suppress(UnreachableError):
            ask(record, "status", timeout=1)
            heard = time.monotonic()
        if time.monotonic() - heard > _ANSWER_SECONDS:
            _signal_owner(record, signal.SIGKILL)
        time.sleep(0.05)
    return sweep_abandoned(record.name, record.token)


@contextmanager
def deployed(topology: "Topology") -> Iterator[Status]:
    """A deployment that lasts for a `with` block, and never outlives this process."""
    from pdctl.runtime.launch import launch

    launched = launch(topology)
    try:
        yield wait_until_ready(launched.record)
    finally:
        stop(launched.record, at_once=True)
        launched.reap()


def _load_patiently(name: str) -> Record | None:
    deadline = time.monotonic() + _REPAIR_SECONDS
    while True:
        try:
            return load(name)
        except UnreadableError as error:
            if not (holders := lock_holders(name)):
                raise
            if time.monotonic() > deadline:
                stopping = f"To stop it without its record, run `kill {' '.join(map(str, holders))}`."
                raise UnreadableError(
                    f"{error.message}, and {name} is running", f"{stopping} {error.fix}"
                ) from None
        time.sleep(0.1)


def _signal_owner(record: Record, number: int) -> None:
    with suppress(ProcessLookupError):
        if record.is_running:
            os.kill(record.owner[0], number)
