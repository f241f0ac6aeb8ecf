"""The errors in a log, each with the frames that raised it. Processes that write at once are told apart."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pdctl.doctor.log_line import LogLine

_EXCEPTION = re.compile(
    r"(?<![\w`'\"(])(?<!raise )(?<!except )[A-Za-z][\w.]{0,80}"
    r"(?:Error(?:_\w{1,40})?|Exception|Exceeded|Failed|Unsupported)(?::(?!:)|$|\()|^Exception: |what\(\): "
    r"|^[a-z_][\w.]{0,60}\.(?:[A-Z]\w{1,60}|\w{0,9}error|timeout): |^_?queue\.Empty$"
)
# What CMake, a compiler, a linker or the loader says. The exception that follows only reports its status.
_TOOL_ERROR = re.compile(
    r"^CMake Error|\bfatal error ?:|\.(?:c|cc|cpp|cu|cuh|h|hpp|hip)[:(]\d[\d:)]{0,20} (?:fatal )?error\b"
    r"|\b(?:ld|nvcc|ptxas|cc1plus|g\+\+|c\+\+|gcc|clang\+{0,2}):? {1,9}(?:error|fatal|cannot)"
    r"|undefined reference to|error while loading shared libraries|symbol lookup error"
)
_COMPLAINT = re.compile(
    r"\b(?:error|fatal|Error|Fatal|FATAL)\b ?:|\bERROR\b|_ERROR|^\[?[EF]\d{4,8} |core dumped"
    r"|^(?:free|malloc|munmap_chunk)\(\): |^double free|^corrupted (?:size|double)"
    r"|panicked at|Assertion .{1,200} failed|command not found|\b(?:[Ff]ailed|FAILED)\b|Permission denied"
    r"|NCCL WARN.{0,80}failure|^Unable to (?:allocate|load|open|initialize)"
    r"|\bis not set correctly|could not be (?:initiali[sz]ed|loaded|opened)"
)
_NONE_FAILED = re.compile(r"\b[Ff]ailed(?: \w{1,20})?[:=] {0,40}0(?![\w.])|(?<![\w.] )\b0 failed\b")
_CONTINUES = re.compile(r":$|validation errors? for \w{1,80}$")
_FRAME = re.compile(r'File "([^"]{1,300})"(?:, line (\d{1,9}))?(?:, in (\S{1,100}))?')
_CODE = ("raise ", "except ", "return ", "assert ", "with ", "if ", "class ", "#", "^", "~")
_LINKS = ("During handling of the above", "The above exception was")
_TEARDOWN = re.compile(r"__del__|shutdown|finaliz|_exit|cleanup|destroy|^close$")

# Lines that a long log's excerpt must keep.
WANTED = (r"(?-i:[a-z](?:Error|Exception)(?::|$))", r"(?-i:ERROR|FATAL)", "core dumped", "fatal error")


class StackFrame(NamedTuple):
    file: str
    line: int | None
    function: str

    def __str__(self) -> str:
        place = self.file.rpartition("-packages/")[2] + (f":{self.line}" if self.line else "")
        return f"{place} in {self.function}" if self.function else place


@dataclass
class LoggedError:
    position: int
    words: list[str]  # its line, and those that complete it
    frames: tuple[StackFrame, ...] = ()  # the innermost first
    chain: list[int] = field(default_factory=list)  # it, and the exceptions raised while handling it
    from_tool: bool = False


@dataclass
class _Stream:
    """What one process is in the middle of printing."""

    frames: list[StackFrame] = field(default_factory=list)
    assertion: str = ""
    follows_frame: bool = False
    is_ignored: bool = False
    last: LoggedError | None = None
    is_linked: bool = False
    is_continued: bool = False


class Tracebacks:
    def __init__(self, lines: Mapping[int, LogLine]) -> None:
        self.errors: dict[int, LoggedError] = {}  # exceptions, and tools' own errors
        self.complaints: list[int] = []  # other lines that report a failure, and say less
        self.cut_short = -1  # the last line of a traceback that never reaches its exception
        self._ignored: set[int] = set()
        streams: dict[str, _Stream] = defaultdict(_Stream)
        for position, line in lines.items():
            if not line.quiet:
                self._read(position, line, streams[line.process])

    def _read(self, position: int, line: LogLine, stream: _Stream) -> None:
        text = line.text
        follows_frame, stream.follows_frame = stream.follows_frame, False
        is_continued, stream.is_continued = stream.is_continued, False
        stream.is_ignored |= text.startswith("Exception ignored")
        if stream.is_ignored:
            self._ignored.add(position)
        if text.startswith("Exception ignored"):
            return
        if frame := _FRAME.match(text):
            stream.frames.append(StackFrame(frame[1], int(frame[2] or 0) or None, frame[3] or ""))
            stream.assertion, stream.follows_frame, self.cut_short = "", True, position
        elif text.startswith("Traceback"):
            stream.frames, self.cut_short = [], position
        elif text.startswith(("KeyboardInterrupt", "SystemExit")):
            stream.frames, self.cut_short = [], -1
        elif text.startswith(_LINKS):
            stream.is_linked = True
        elif text.startswith(_CODE):
            if text.startswith("assert "):
                stream.assertion = text
            if line.loud and text.startswith(("assert ", "raise ")):
                self.cut_short = position
        elif _TOOL_ERROR.search(text):
            stream.last = self.errors[position] = LoggedError(position, [text], (), [position], True)
            stream.is_continued = text.endswith(":")
        elif _EXCEPTION.search(text):
            self._end_traceback(position, text, stream)
        elif is_continued and stream.last:
            stream.last.words.append(text)
        elif not follows_frame and (line.loud or _COMPLAINT.search(_NONE_FAILED.sub("", text))):
            self.complaints.append(position)

    def _end_traceback(self, position: int, text: str, stream: _Stream) -> None:
        words = [text, stream.assertion] if stream.assertion and ":" not in text else [text]
        chain = stream.last.chain if stream.last and stream.is_linked else []
        chain.append(position)
        stream.last = LoggedError(position, words, tuple(reversed(stream.frames)), chain)
        self.errors[position], self.cut_short = stream.last, -1
        stream.frames, stream.assertion = [], ""
        stream.is_ignored = stream.is_linked = False
        stream.is_continued = bool(_CONTINUES.search(text))

    def was_ignored(self, position: int) -> bool:
        """Whether Python only printed it, as it does for an exception in a destructor."""
        return position in self._ignored

    def interrupts_work(self, position: int) -> bool:
        """Whether it is an exception from other code than that which ends a program."""
        error = self.errors.get(position)
        if error is None or self.was_ignored(position) or "DeadError" in error.words[0]:
            return False
        return not any(_TEARDOWN.search(frame.function) for frame in error.frames)
