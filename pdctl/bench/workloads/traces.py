"""Request traces: Azure's and BurstGPT's CSV and Mooncake's JSON Lines, with columns found by name."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.workloads import cells
from pdctl.bench.workloads.files import json_rows, looks_like_json
from pdctl.bench.workloads.workload import MAX_REQUESTS, Workload
from pdctl.errors import BadInputError

TITLE_ROWS = 50
MOONCAKE_BLOCK = 512
SPREADSHEET_DAYS = range(36_526, 73_051)  # the years 2000 to 2099
ROW_FIX = "correct or remove that row"
_REMARK = re.compile(r"```|#(?!#|N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #VALUE! or ####

Row = tuple[int, dict[str, Any]]  # its line, and its cells by normalised name
T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    name: str
    input: str
    output: str
    seconds_per_unit: float  # where the timestamp is a plain number


FORMATS = (
    Format("Azure", "contexttokens", "generatedtokens", 1),
    Format("BurstGPT", "requesttokens", "responsetokens", 1),
    Format("Mooncake", "inputlength", "outputlength", 0.001),
)
COLUMNS_FIX = (
    "a trace needs TIMESTAMP, ContextTokens and GeneratedTokens (Azure); Timestamp, Request tokens and"
    " Response tokens (BurstGPT); or timestamp, input_length and output_length (Mooncake)"
)


def _normalise(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _format_of(names: Sequence[str]) -> Format | None:
    return next((f for f in FORMATS if {"timestamp", f.input, f.output} <= set(names)), None)


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str]] | None:
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = [_normalise(name) for name in line.split(delimiter)]
            if _format_of(names):
                return index, delimiter, names
    return None


def _csv_rows(path: Path, text: str) -> Iterator[Row]:
    header = _find_header(text.split("\n", TITLE_ROWS)[:TITLE_ROWS])
    if not header:
        raise BadInputError(f"{path} has no header row of a known trace", COLUMNS_FIX)
    index, delimiter, names = header
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadInputError(f"{path}, line {index + 1}: two columns are called {twice[0]}", "remove one")
    reader = csv.reader(
        islice(io.StringIO(text), index + 1, None), delimiter=delimiter, skipinitialspace=True
    )
    line = index + 2
    try:
        for row in reader:
            values = [value.strip() for value in row]
            is_header_again = [_normalise(value) for value in values] == names
            if any(values) and not _REMARK.match(values[0]) and not is_header_again:
                if any(values[len(names) :]):
                    raise BadInputError(f"{path}, line {line}: more cells than the header has", ROW_FIX)
                yield line, dict(zip(names, values, strict=False))
            line = index + 2 + reader.line_num
    except csv.Error as error:
        raise BadInputError(f"{path}, line {line}: {error}", ROW_FIX) from None


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    for line, value in json_rows(path, text):
        if not isinstance(value, dict):
            raise BadInputError(f"{path}, line {line}: not a JSON object", ROW_FIX)
        yield line, {_normalise(key): cell for key, cell in value.items()}


def _column(path: Path, rows: Sequence[Row], name: str, read: Callable[[list[str]], T]) -> T:
    texts = ["" if row.get(name) is None else str(row[name]).strip() for _, row in rows]
    try:
        if "" in texts:
            raise cells.CellError(texts.index(""), "is missing")
        return read(texts)
    except cells.CellError as error:
        value = f" {texts[error.row][:40]!r}" if texts[error.row] else ""
        raise BadInputError(f"{path}, line {rows[error.row][0]}: {name}{value} {error}", ROW_FIX) from None


def _seconds(form: Format, semicolons: bool, texts: list[str]) -> list[float]:
    if not cells.are_numbers(texts):
        return cells.read_dates(texts)
    numbers = cells.read_numbers(texts, may_be_european=semicolons)
    unit = form.seconds_per_unit
    if numbers[0] > 1e9:  # since 1970, in whichever unit puts it in our time
        unit = next((unit for unit in (1, 1e-3, 1e-6) if numbers[0] * unit < 1e11), 1e-9)
    elif form.name == "Azure" and int(numbers[0]) in SPREADSHEET_DAYS:
        unit = 86_400
    return [number * unit for number in numbers]


def _blocks(path: Path, row: Row, input_len: int) -> tuple[tuple[int, int], ...]:
    line, values = row
    ids = values.get("hashids") or []
    if isinstance(ids, str):
        ids = re.findall(r"[^\s,;\[\]]+", ids)
    digits = [str(block).removesuffix(".0") for block in ids] if isinstance(ids, list) else [""]
    if not all(re.fullmatch(r"-?[0-9]{1,40}", block) for block in digits):
        raise BadInputError(f"{path}, line {line}: hash_ids is not a list of whole numbers", ROW_FIX)
    starts = range(0, input_len, MOONCAKE_BLOCK)
    return tuple(
        (int(block) % 2**64, min(MOONCAKE_BLOCK, input_len - start))
        for block, start in zip(digits, starts, strict=False)
    )


def read_trace(path: Path, text: str, *, whole: bool) -> Workload:
    """`text` is the whole file, or only its head."""
    if not whole:
        text = text[: text.rfind("\n") + 1]
    is_json = looks_like_json(text)
    rows = list(islice((_json_rows if is_json else _csv_rows)(path, text), MAX_REQUESTS))
    if not rows:
        raise BadInputError(f"{path} holds no requests", COLUMNS_FIX)
    form = _format_of(list(rows[0][1])) or _format_of([name for _, row in rows[:100] for name in row])
    if not form:
        raise BadInputError(f"{path}, line {rows[0][0]}: a column is missing", COLUMNS_FIX)

    times = _column(path, rows, "timestamp", partial(_seconds, form, not is_json and ";" in text[:4096]))
    inputs = _column(path, rows, form.input, cells.read_counts)
    outputs = _column(path, rows, form.output, cells.read_counts)
    # BurstGPT marks a request that failed with no response tokens.
    kept = sorted((i for i in range(len(rows)) if inputs[i] and outputs[i]), key=times.__getitem__)
    if not kept:
        raise BadInputError(f"{path} holds no request with both input and output tokens", COLUMNS_FIX)
    requests = tuple(
        BenchRequest(
            inputs[i], outputs[i], times[i] - times[kept[0]], prefix=_blocks(path, rows[i], inputs[i])
        )
        for i in kept
    )
    notes = []
    if len(kept) < len(rows):
        notes.append(f"left out {len(rows) - len(kept)} rows of {path.name} with 0 tokens")
    if not whole or len(rows) == MAX_REQUESTS:
        notes.append(f"read only the first {len(rows):,} rows of {path.name}")
    return Workload(f"{form.name} trace {path.name}", requests, "trace", tuple(notes))
