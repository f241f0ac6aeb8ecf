"""How the run in a log went: whether it served, and what its first real error was."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pdctl.doctor.facts import LogLine

_STARTED = r"Application startup complete|Uvicorn running on"
_SERVED = (
    r'" 200 OK|HTTP/1\.1" 200|Avg generation throughput|Processed prompts: 100%|Generated text: '
    r"|Throughput: [\d.]+ requests/s|Avg latency: \d"
)
_STOPPED = r"Shutting down|KeyboardInterrupt|shutdown triggered|received signal=SIG(?:TERM|INT)"
_EXCEPTION = re.compile(
    r"(?<![\w`'\"(])(?<!raise )(?<!except )[A-Za-z][\w.]{0,80}"
    r"(?:Error(?:_\w{1,40})?|Exception|Exceeded|Failed|Unsupported)(?::(?!:)|$|\()|^Exception: |what\(\): "
)
_COMPLAINT = re.compile(
    r"\b(?:error|fatal|Error|Fatal|FATAL)\b ?:|\bERROR\b|_ERROR|^\[?[EF]\d{4,8} |Traceback \(most|core dumped"
    r"|panicked at|Assertion .{1,200} failed|command not found|\b(?:[Ff]ailed|FAILED)\b|Permission denied"
    r"|NCCL WARN.{0,80}failure|^Unable to (?:allocate|load|open|initialize)"
    r"|\bis not set correctly|could not be (?:initiali[sz]ed|loaded|opened)"
)
_FRAME = re.compile(r'File "([^"]{1,300})"')
_CODE = ("raise ", "except ", "return ", "assert ", "with ", "if ", "class ", "#", "Traceback")

# Lines that a long log's excerpt must keep for this module.
WANTED = (
    _STARTED,
    _SERVED,
    _STOPPED,
    r"(?-i:[a-z](?:Error|Exception)(?::|$))",
    r"(?-i:ERROR|FATAL)",
    "core dumped",
)


@dataclass(frozen=True)
class Story:
    """Each field is a position among the lines, or -1."""

    started: int  # the first start that completed
    restarted: int  # the last
    served: int  # the last sign of a working server
    stopped: int  # the first request to stop


def read_story(lines: Sequence[LogLine]) -> Story:
    def where(pattern: str) -> list[int]:
        search = re.compile(pattern).search
        return [index for index, line in enumerate(lines) if search(line.text)] or [-1]

    started = where(_STARTED)
    return Story(started[0], started[-1], max(started[-1], where(_SERVED)[-1]), where(_STOPPED)[0])


def is_exception(line: LogLine) -> bool:
    return not line.quiet and not line.text.startswith(_CODE) and bool(_EXCEPTION.search(line.text))


def is_frame(line: LogLine) -> bool:
    """Whether it belongs to a traceback that was not logged as a mere warning."""
    starts = ('File "', "Traceback", *(("assert ", "raise ") if line.loud else ()))
    return not line.quiet and line.text.startswith(starts)


def real_errors(lines: Sequence[LogLine], skip: Collection[int]) -> list[int]:
    """The positions of exceptions, and then of other complaints, which say less."""
    candidates = [index for index, line in enumerate(lines) if not line.quiet and index not in skip]
    exceptions = [index for index in candidates if is_exception(lines[index])]
    complaints = [
        index
        for index in candidates
        if (lines[index].loud or _COMPLAINT.search(lines[index].text)) and not _is_traceback(lines, index)
    ]
    return exceptions + complaints


def _is_traceback(lines: Sequence[LogLine], index: int) -> bool:
    """Whether the line is a frame, its code or a heading, and not the error itself."""
    text = lines[index].text
    if text.startswith((*_CODE, "File ", "^", "~", "During handling", "The above exception")):
        return True
    return index > 0 and lines[index - 1].text.startswith("File ")


def was_ignored(lines: Sequence[LogLine], index: int) -> bool:
    """Whether Python only printed the exception, as it does for one in a destructor."""
    before = [line.text for line in lines[max(0, index - 40) : index]]
    starts = [number for number, text in enumerate(before) if text.startswith("Traceback")]
    return bool(starts) and starts[-1] > 0 and before[starts[-1] - 1].startswith("Exception ignored")


def error_words(lines: Sequence[LogLine], index: int) -> str:
    """The error; and for one without a message, the assertion that failed."""
    before = [line.text for line in lines[max(0, index - 3) : index] if line.text.startswith("assert ")]
    return " ".join([lines[index].text, *([] if ":" in lines[index].text else before[-1:])])


def raising_files(lines: Sequence[LogLine], index: int) -> list[str]:
    """The files of the last few frames before an error, the innermost first."""
    frames = (_FRAME.search(line.text) for line in reversed(lines[max(0, index - 10) : index + 1]))
    return [frame[1] for frame in frames if frame]
