"""Reading the files that users name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdctl.errors import BadInputError
from pdctl.text import decode
from pdctl.units import GIB, format_size

MAX_FILE_BYTES = GIB  # the whole of ShareGPT is 0.7
_JSON_START = re.compile(r'^\s*(\{|\[\s*[{"\]])', re.MULTILINE)


def read_head(path: Path, size: int) -> tuple[str, bool]:
    """The text of the file's first `size` bytes, and whether that is all of it."""
    try:
        with path.open("rb") as file:
            data, whole = file.read(size), not file.read(1)
    except OSError as error:
        raise BadInputError(f"can't read {path}: {error.strerror}", "check the path") from None
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise BadInputError(f"{path} is packed, or a spreadsheet", "unpack it, or save it as CSV or JSON")
    return decode(data), whole


def read_text(path: Path) -> str:
    if not (path.is_file() and path.stat().st_size > MAX_FILE_BYTES):
        text, whole = read_head(path, MAX_FILE_BYTES)
        if whole:
            return text
    raise BadInputError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}", "use a part of it")


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.search("\n".join(text[:4096].split("\n")[:10])))


def json_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """(line, value) for each row of JSON Lines, or each item of a JSON list. A title is passed over."""
    decoder = json.JSONDecoder()
    position = counted = 0
    line, started = 1, False
    while position < len(text):
        character = text[position]
        if character in " \t\n,]\ufeff\x1a" or (character == "[" and not started):
            position += 1
        elif character in "#/`" or not (started or character in '{"'):
            position = text.find("\n", position) + 1 or len(text)
        else:
            line, counted = line + text.count("\n", counted, position), position
            try:
                value, position = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                reason = error.msg if isinstance(error, json.JSONDecodeError) else "too deep or too long"
                raise BadInputError(
                    f"{path}, line {line}: not JSON: {reason}", "correct or remove that row"
                ) from None
            started = True
            yield line, value
