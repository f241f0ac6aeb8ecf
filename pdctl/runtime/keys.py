"""Which key file a deployment has, and bringing a change of one into force."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pdctl.errors import PdctlError
from pdctl.runtime.client import converse
from pdctl.runtime.store.state_file import Record, load_running
from pdctl.topology.load import load_topology

_ANSWER_SECONDS = 10.0
_APPLY_SECONDS = 40.0  # longer than the supervisor waits for its proxies


def file_of(record: Record) -> Path | None:
    """The one in use, whatever has become of the topology since. Or else the one that it would use."""
    return _resolved(_ask(record).get("key_file")) or _file_in_topology(record)


def first_key(record: Record) -> str | None:
    """One that its proxy takes now, also where the keys came from the environment of `up`."""
    return _ask(record).get("key")


def apply(file: Path) -> Iterator[tuple[str, PdctlError | None]]:
    """Each running deployment that has this file, with the reason if it has not taken the keys."""
    for record in load_running():
        answer = _ask(record)
        try:
            if _resolved(answer.get("key_file")) == file:
                converse(record, "keys", timeout=_APPLY_SECONDS, read_again=True)
                yield record.name, None
            elif _may_use(record, file, if_unknown=not answer):
                yield record.name, PdctlError("it has not read that file again")
        except PdctlError as error:
            yield record.name, error


def _ask(record: Record) -> dict[str, Any]:
    with suppress(PdctlError):  # it is starting, frozen, or of an earlier release
        if record.is_running:
            return converse(record, "keys", timeout=_ANSWER_SECONDS)
    return {}


def _may_use(record: Record, file: Path, *, if_unknown: bool) -> bool:
    with suppress(PdctlError):
        return _file_in_topology(record) == file
    return if_unknown


def _file_in_topology(record: Record) -> Path | None:
    if (origin := record.origin) is None:
        return None
    here = Path.cwd()
    with suppress(OSError):  # then a relative path is reported as missing
        os.chdir(origin.folder)  # where the paths that `up` was given start
    try:
        return _resolved(load_topology(origin.path, origin.model, origin.overrides).proxy.api_key_file)
    finally:
        os.chdir(here)


def _resolved(file: str | None) -> Path | None:
    return Path(os.path.realpath(file)) if file else None
