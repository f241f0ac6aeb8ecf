"""Log files: one for each process tree, rotated, with a time on every line so that they can be merged."""

import heapq
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import NamedTuple

from pdctl.runtime.store.state_file import folder_of
from pdctl.units import MIB

SUPERVISOR = "pdctl"
MAX_BYTES, OLD_FILES = 16 * MIB, 2
_VLLM_PREFIX = "(?:chatcmpl|cmpl|embd|pooling|classify|score)-"


class Line(NamedTuple):
    time: str
    source: str
    text: str


class _Handler(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs the line, and nothing more."""


class Log:
    def __init__(self, deployment: str, source: str) -> None:
        self.path = path_of(deployment, source)
        self._handler = _Handler(
            self.path,
            maxBytes=MAX_BYTES,
            backupCount=OLD_FILES,
            encoding="utf-8",
            errors="replace",
            delay=True,
        )

    def write(self, lines: Sequence[str]) -> None:
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        self._handler.emit(logging.makeLogRecord({"msg": "\n".join(f"{now} {line}" for line in lines)}))

    def close(self) -> None:
        with suppress(OSError):
            self._handler.close()


def path_of(deployment: str, source: str) -> Path:
    return folder_of(deployment) / "logs" / f"{source}.log"


def begin_run(deployment: str) -> None:
    """Keep the last run's logs in a folder beside this one's, in place of the run's before."""
    current = folder_of(deployment) / "logs"
    previous = current.with_name("logs.previous")
    for folder in (current, previous):
        folder.mkdir(mode=0o700, exist_ok=True)
    for path in previous.glob("*.log*"):
        path.unlink()
    for path in current.glob("*.log*"):
        path.rename(previous / path.name)


def sources(deployment: str) -> list[str]:
    return sorted(path.stem for path in path_of(deployment, SUPERVISOR).parent.glob("*.log"))


class Reader:
    """Gives what is new in a deployment's logs on each call, across rotations."""

    def __init__(self, deployment: str, source: str | None = None, request: str | None = None) -> None:
        self._deployment, self._source = deployment, source
        self._is_wanted = _mention_of(request).search if request else None
        self._positions: dict[str, tuple[int, int]] = {}  # source: inode, offset

    def read(self) -> Iterator[Line]:
        wanted = [self._source] if self._source else sources(self._deployment)
        return heapq.merge(*map(self._new_lines, wanted), key=lambda line: line.time)

    def _new_lines(self, source: str) -> Iterator[Line]:
        newest = path_of(self._deployment, source)
        files = []
        for path in (*(Path(f"{newest}.{age}") for age in range(OLD_FILES, 0, -1)), newest):
            with suppress(FileNotFoundError):
                files.append((path, path.stat().st_ino))
        inode, offset = self._positions.get(source, (0, 0))
        start = next((index for index, (_, each) in enumerate(files) if each == inode), 0)
        stamp = ""
        for path, each in files[start:]:
            with suppress(FileNotFoundError), path.open("rb") as file:
                position = file.seek(offset if each == inode else 0)
                for raw in file:
                    if not raw.endswith(b"\n"):
                        break
                    position += len(raw)
                    self._positions[source] = (each, position)
                    text = raw[:-1].decode(errors="replace")
                    if text[10:11] == "T" and text[:4].isdigit():  # a crash's own output has no time
                        stamp, _, text = text.partition(" ")
                    if not self._is_wanted or self._is_wanted(text):
                        yield Line(stamp, source, text)


def _mention_of(request: str) -> re.Pattern[str]:
    """pdctl writes a request's id as it is. vLLM adds a prefix, as in an answer's `id`, and suffixes."""
    ids = "|".join(map(re.escape, {request, re.sub(f"^{_VLLM_PREFIX}", "", request) or request}))
    by_vllm = rf"{_VLLM_PREFIX}(?:{ids})(?:-\d+)?(?:-[0-9a-f]{{8}})?(?![\w-])"
    return re.compile(rf"(?:id=|request )(?:{ids})(?!\S)|{by_vllm}")
