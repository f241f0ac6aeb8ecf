"""`pdctl usage`."""

import csv
import re
import sys
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from pdctl.cli.options import JsonOption, NameArgument
from pdctl.cli.output import print_json, require_linux
from pdctl.errors import BadInputError
from pdctl.proxy.usage import store
from pdctl.text import printable

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": store.DAY, "w": 7 * store.DAY}
_HEADINGS = ("requests", "errors", "prompt", "cached", "completion")
_UNNAMED = {"client": "(no key)", "model": "(unknown)"}

Rows = list[dict[str, Any]]


def command(
    name: NameArgument = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="An age such as 90m or 7d, or a date or time in UTC.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Read a lone proxy's --usage-file.")
    ] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each day, key and model.")] = False,
) -> None:
    """Show requests, errors and tokens by key, model and day. It works after `down` too.

    \b
    Example:
      pdctl usage --since 7d
    """
    if as_json and as_csv:
        raise BadInputError("--json and --csv don't go together", "Give one of them.")
    now = time.time()
    start = 0 if since is None else store.counted_from(_parse_since(since, now), now)
    path = _find_file(name, file)
    groupings = [("day", "client", "model")] if as_csv else [("client",), ("model",), ("day",)]
    tables = store.read(path, start, *groupings) if path.exists() else [[] for _ in groupings]
    if as_csv:
        _print_csv(tables[0])
        return
    clients, models, days = tables
    for rows in (clients, models):
        rows.sort(key=lambda row: -row["prompt_tokens"] - row["completion_tokens"])
    total = {count: sum(row[count] for row in days) for count in store.COUNTS}
    began = None if since is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start))
    if as_json:
        clients = [{"name": row.pop("client"), **row} for row in clients]
        models = [{"name": row.pop("model"), **row} for row in models]
        print_json({"since": began, "total": total, "clients": clients, "models": models, "days": days})
    elif days:
        print(f"Since {began}\n\n" if began else "", end="")
        _print_tables({"client": clients, "model": models, "day": [*days, {"day": "total", **total}]})
    else:
        print(f"No requests since {began}." if began else "No requests are recorded.")


def _parse_since(text: str, now: float) -> float:
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text):
        return max(now - float(age[1]) * _UNITS[age[2]], 0)
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        return max(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp(), 0)
    raise BadInputError(
        f"--since can't be {text!r}", "Use an age such as 90m, 12h or 7d, or 2026-01-05, or 2026-01-05T09:30."
    )


def _find_file(name: str | None, file: Path | None) -> Path:
    if file is None:
        require_linux("usage")
        from pdctl.runtime import client
        from pdctl.runtime.store.state_file import folder_of

        if name and (path := folder_of(name) / store.FILE_NAME).exists():  # even if its record is damaged
            return path
        return folder_of(client.find(name).name) / store.FILE_NAME
    if name:
        raise BadInputError("a deployment and --file don't go together", "Give one of them.")
    if not file.is_file():
        raise BadInputError(f"there is no file {file}", "Name the file that the proxy has as --usage-file.")
    return file


def _print_tables(tables: dict[str, Rows]) -> None:
    """With columns in common. Rich would take seconds over 10,000 keys."""
    lines: list[list[str]] = []
    for column, rows in tables.items():
        lines += [[], [{"client": "key", "day": "day (UTC)"}.get(column, column), *_HEADINGS]]
        for row in rows:
            name = " ".join(printable(row[column]).split()) or _UNNAMED[column]
            lines.append([name, *(f"{row[count]:,}" for count in store.COUNTS)])
    first, *widths = (max(map(cell_len, cells)) for cells in zip(*filter(None, lines), strict=True))
    for name, *numbers in (line or [""] for line in lines[1:]):
        cells = (number.rjust(width) for number, width in zip(numbers, widths, strict=False))
        print("  ".join([name + " " * (first - cell_len(name)), *cells]).rstrip())


def _print_csv(rows: Rows) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["day", "client", "model", *store.COUNTS])
    for day, client, model, *counts in map(dict.values, rows):
        writer.writerow([day, _as_text(client), _as_text(model), *counts])


def _as_text(name: str) -> str:
    """A spreadsheet would run `=A1` as a formula, and read `007` as a number, but not after an apostrophe."""
    name = printable(name)
    return f"'{name}" if re.match(r"[\s=+\-@'\d.]|(?i:true|false)$", name) else name
