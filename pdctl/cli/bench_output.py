"""What `bench` and `tune` print and save."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import rich.box
import rich.progress
import rich.table
import typer

from pdctl.bench.experiments.verdict import SPLIT
from pdctl.bench.progress import BenchProgress
from pdctl.bench.report.meaning import conclusion_of
from pdctl.bench.report.tables import Table, facts_of, tables_of, warnings_of
from pdctl.bench.result import Report
from pdctl.cli.output import console, note, print_json, say, warn
from pdctl.errors import BadInputError, PdctlError
from pdctl.text import printable

INTERRUPTED = 130


class _Bar(BenchProgress):
    def __init__(self, bar: rich.progress.Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=None, visible=False)

    def note(self, text: str) -> None:
        note(text)

    def start(self, text: str, requests: int | None = None) -> None:
        if self._bar.disable:
            note(text)
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(printable(text), total=requests)

    def advance(self) -> None:
        self._bar.advance(self._task)


@contextmanager
def progress_bar() -> Iterator[BenchProgress]:
    """A bar on a terminal, and a line for each stage elsewhere."""
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=None),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console(stderr=True),
        disable=not console(stderr=True).is_terminal,
        transient=True,
        refresh_per_second=2,  # drawing holds up the load generator
    ) as bar:
        yield _Bar(bar)


def check_writable(*paths: Path | None) -> None:
    """Before measuring, so that no result is lost to a typing mistake."""
    for path in filter(None, paths):
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise BadInputError(
                f"can't write the file {path}", "name a file in a folder that you may write to"
            )


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, title in enumerate(table.header):
        grid.add_column(printable(title), justify="right" if column else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(printable, row))
    console().print(grid)


def paragraph(text: str, style: str | None = None) -> None:
    console().print(printable(text), style=style)


def save_json(document: Any, path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(document, indent=2) + "\n")
        note(f"Saved {path}")


def present(
    report: Report, as_json: bool, result_file: Path | None, html: Path | None, detailed: bool = False
) -> None:
    document = report.to_json(detailed=detailed)
    save_json(document, result_file)
    if html:
        from pdctl.bench.report.page import render_page

        html.write_text(render_page(report), encoding="utf-8")
        note(f"Saved {html}")
    if as_json:
        print_json(document)
    else:
        for name, value in facts_of(report):
            paragraph(f"{name}: {value}")
        for table in tables_of(report):
            say()
            print_table(table)
        say()
    for warning in warnings_of(report):
        warn(warning)
    if not as_json and (conclusion := conclusion_of(report)):
        paragraph(conclusion, "bold")


def exit_by(report: Report) -> None:
    if report.interrupted or any(run.interrupted for run in report.runs):
        raise typer.Exit(INTERRUPTED)
    if not any(run.completed for run in report.runs):
        raise PdctlError("every request failed", "see the errors above, and the server's log")


def result_path(folder: Path | None, name: Path | None) -> Path:
    """As vLLM does, this makes the folder."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    return (folder or Path()) / (name or f"pdctl-bench-{datetime.now():%Y%m%d-%H%M%S}.json")


def print_next_step(comparison: Report) -> None:
    if comparison.winner not in (None, SPLIT):
        say("\nThis topology runs it:\n")
        say(comparison.topologies[str(comparison.winner)])
    elif not comparison.winner and comparison.runs and not comparison.runs[0].targets:
        paragraph("With --goodput, your own latency targets decide.")
