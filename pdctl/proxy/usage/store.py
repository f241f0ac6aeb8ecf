"""The usage file: sums in SQLite, so that its size goes by keys and days, and not by requests.

Writers only add to the sums, so several proxies can share a file. It has SQLite's plain journal, since a
write-ahead log needs a local disk, and room on it even for reading.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pdctl.errors import PdctlError

VERSION = 1
APPLICATION_ID = int.from_bytes(b"pdcu", "big")
FILE_NAME = "usage.sqlite"  # in a deployment's folder
COUNTS = ("requests", "errors", "prompt_tokens", "cached_tokens", "completion_tokens")
MINUTE, DAY = 60, 86_400
MINUTES_KEPT = 8 * DAY
LOCK_SECONDS = 2
_ROWS_AT_ONCE = 120  # old releases of SQLite take 999 values in a statement

Sums = Mapping[tuple[int, str, str], Sequence[int]]  # by the start of a day in UTC, the client and the model


def add(path: Path, sums: Sums, now: float) -> None:
    """Adds all or nothing, and makes the file if there is none."""
    with suppress(FileExistsError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))  # its journal gets the same mode
    minute = int(now) // MINUTE * MINUTE
    days = [(*key, *counts) for key, counts in sums.items()]
    # What has waited past midnight goes to its own day's last minute.
    minutes = [
        (max(day, min(minute, day + DAY - MINUTE)), client, model, *counts)
        for (day, client, model), counts in sums.items()
    ]
    with _opened(path, "IMMEDIATE") as database:
        if not _has_tables(database, path):
            _create_tables(database)
        _add_rows(database, "days", days)
        _add_rows(database, "minutes", minutes)
        database.execute("DELETE FROM minutes WHERE start < ?", (minute - MINUTES_KEPT,))
        database.commit()


def counted_from(since: float, now: float) -> int:
    """The start of its minute, or of its day if the file no longer has that minute."""
    step = MINUTE if since > now - MINUTES_KEPT + MINUTE else DAY
    return int(since) // step * step


def read(path: Path, start: int, *groupings: Sequence[str]) -> list[list[dict[str, Any]]]:
    """The sums from `start` on, once for each list of columns: of `day`, `client` and `model`."""
    sums = ", ".join(f"sum({name}) AS {name}" for name in COUNTS)
    first_whole_day = -(-start // DAY) * DAY
    with _opened(path, "DEFERRED") as database:
        if not _has_tables(database, path):
            return [[] for _ in groupings]
        database.row_factory = sqlite3.Row
        rows = (
            "SELECT date(start, 'unixepoch') AS day, * FROM days WHERE start >= ?2 UNION ALL "
            "SELECT date(start, 'unixepoch'), * FROM minutes WHERE start >= ?1 AND start < ?2"
        )
        queries = (
            f"SELECT {columns}, {sums} FROM ({rows}) GROUP BY {columns} ORDER BY {columns}"
            for columns in map(", ".join, groupings)
        )
        return [list(map(dict, database.execute(query, (start, first_whole_day)))) for query in queries]


@contextmanager
def _opened(path: Path, lock: str) -> Iterator[sqlite3.Connection]:
    """In one transaction. Opening it each time follows a file that was moved away or mended."""
    uri = f"{path.absolute().as_uri()}?mode=rw"  # after a crash, a reader too must roll the journal back
    try:
        with closing(sqlite3.connect(uri, LOCK_SECONDS, isolation_level=None, uri=True)) as database:
            database.execute(f"BEGIN {lock}")
            yield database
    except sqlite3.OperationalError as error:
        raise PdctlError(
            f"can't use the usage file {path}: {error}",
            "Check its owner, the free space, and that no other program holds it.",
        ) from None
    except sqlite3.DatabaseError as error:
        raise PdctlError(
            f"the usage file {path} is damaged: {error}",
            "Move it away, and the proxy starts a new one. `sqlite3 FILE .recover` may save its figures.",
        ) from None


def _has_tables(database: sqlite3.Connection, path: Path) -> bool:
    """False for an empty file. Raises for one that is not this pdctl's to read or change."""
    application, version, tables = (
        database.execute(query).fetchone()[0]
        for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if not (application or version or tables):
        return False
    if application != APPLICATION_ID:
        raise PdctlError(f"{path} is another program's database", "Name another file, or move this one away.")
    if version > VERSION:
        raise PdctlError(
            f"{path} was written by a newer pdctl (format {version})", "Upgrade pdctl to use it."
        )
    return True


def _create_tables(database: sqlite3.Connection) -> None:
    counts = ", ".join(f"{name} INTEGER" for name in COUNTS)
    for table in ("days", "minutes"):
        database.execute(
            f"CREATE TABLE {table} (start INTEGER, client TEXT, model TEXT, {counts}, "
            "PRIMARY KEY (start, client, model)) WITHOUT ROWID"
        )
    database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {VERSION}")


def _add_rows(database: sqlite3.Connection, table: str, rows: Sequence[Sequence[object]]) -> None:
    """Many in a statement, since each statement takes the interpreter's lock from the proxy's loop."""
    additions = ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[first : first + _ROWS_AT_ONCE]
        places = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
        database.execute(
            f"INSERT INTO {table} VALUES {places} "
            f"ON CONFLICT (start, client, model) DO UPDATE SET {additions}",
            [value for row in some for value in row],
        )
