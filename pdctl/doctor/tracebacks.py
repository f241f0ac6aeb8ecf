"""The errors in a log, each with the frames that raised it. Processes that write at once are told apart."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pdctl.doctor.log_line import LogLine

_EXCEPTION = re.compile(
    r"(?<![\w`'\"(])(?<!raise )(?<!except )[A-Za-z][\w.]{0,80}"
    r"(?:Error(?:_\w{1,40})?|Exception|Exceeded|Failed|Unsupported)(?::(?!:)|$|\()|^Exception: "
    r"|^[a-z_][\w.]{0,60}\.(?:[A-Z]\w{1,60}|\w{0,9}error|timeout): |^_?queue\.Empty$|^Fatal Python error: "
)
# What a tool or a native library says. The exception or the signal beside it only reports its status.
_REASON = re.compile(
    r"^CMake Error|\bfatal error ?:|\.(?:c|cc|cpp|cu|cuh|h|hpp|hip)[:(]\d[\d:)]{0,20} (?:fatal )?error\b"
    r"|\b(?:ld|nvcc|ptxas|cc1plus|g\+\+|c\+\+|gcc|clang\+{0,2}):? {1,9}(?:error|fatal|cannot)"
    r"|undefined reference to|error while loading shared libraries|symbol lookup error|what\(\): "
    r"|^(?![\w.]{1,80}Error: ).{0,200}?(?:\bFATAL\b ?:|UCX {1,9}(?:ERROR|FATAL)|NCCL WARN.{0,80}failure"
    r"|Check failed: |panicked at|(?<!\] )Assertion .{1,200} failed"
    r"|\bE[A-Z\d]\d{4}(?!: Inner Error)[:\[)])"  # CANN's codes
)
_QUOTES = re.compile(r"(?:subprocess|stderr|Last error):$")  # the next line is another program's
_COMPLAINT = re.compile(
    r"\b(?:error|fatal|Error|Fatal)\b ?:|\bERROR\b|_ERROR|^\[?[EF]\d{4,8} |core dumped"
    r"|^(?:free|malloc|munmap_chunk)\(\): |^double free|^corrupted (?:size|double)"
    r"|command not found|\b(?:[Ff]ailed|FAILED)\b|Permission denied"
    r"|^Unable to (?:allocate|load|open|initialize)"
    r"|\bis not set correctly|could not be (?:initiali[sz]ed|loaded|opened)"
)
_NONE_FAILED = re.compile(r"\b[Ff]ailed(?: \w{1,20})?[:=] {0,40}0(?![\w.])|(?<![\w.] )\b0 failed\b")
_CONTINUES = re.compile(r":$|validation errors? for \w{1,80}$")
_FRAME = re.compile(r'File "([^"]{1,300})"(?:, line (\d{1,9}))?(?:,? in (\S{1,100}))?')
_CODE = ("raise ", "except ", "return ", "assert ", "with ", "if ", "class ", "#", "^", "~", "warnings.warn")
_LINKS = ("During handling of the above", "The above exception was")
_IGNORED = re.compile(r"Exception (?:ignored|in thread .{1,40}_report_usage)")
_TEARDOWN = re.compile(r"__del__|shutdown|finaliz|_exit|cleanup|destroy|^close$")
_SLIP = re.compile(
    r"(?:Key|Index|Attribute|Type|Name|UnboundLocal|ZeroDivision)Error\b|AssertionError$"
    r"|ValueError: (?:.{1,12} values to unpack|invalid literal|could not convert|m..\(\) )"
    r"|RuntimeError: (?:shape|The (?:expanded )?size of|mat1 and mat2|Sizes of tensors|Expected all tensors)"
)
_DELIBERATE = re.compile(r"AssertionError: |ValueError: |NotImplementedError: |.{0,200}Value error, ")
# Messages that only carry another: a worker's, a validator's, or that of an exception in the compiler.
_CARRIED = re.compile(
    r"Worker failed with error '(.*)', please check|(?:Value error|Assertion failed), (.*?)(?: \[type=|$)"
    r"|^(?:[\w.]{1,80}(?:Error|Exception): ){1,5}(\w{1,40}Error: .*)"
)
_NEAR = 30  # lines between a reason and the error that passes it on
_SENTENCE = 5  # words

# Lines that a long log's excerpt must keep.
WANTED = (r"(?-i:[a-z](?:Error|Exception)(?::|$))", r"(?-i:ERROR|FATAL)", "core dumped", "fatal error")


class StackFrame(NamedTuple):
    file: str
    line: int | None
    function: str

    def __str__(self) -> str:
        place = self.file.rpartition("-packages/")[2] + (f":{self.line}" if self.line else "")
        return f"{place} in {self.function}" if self.function else place


@dataclass(eq=False)
class LoggedError:
    words: dict[int, str]  # by position: its line, and those that complete it
    frames: tuple[StackFrame, ...] = ()  # the innermost first
    statement: str = ""  # the innermost frame's source line
    begins: int = -1  # where its traceback does
    chain: list[int] = field(default_factory=list)  # it, and the exceptions raised while handling it
    is_reason: bool = False  # a tool's or a native library's own words
    is_quoted: bool = False  # taken for a reason only because of the line before it

    @property
    def position(self) -> int:
        return next(iter(self.words))

    @property
    def message(self) -> str:
        return " ".join(self.words.values())

    @property
    def innermost(self) -> str:
        """The message without what wraps it."""
        message = self.message[:2000]
        if message == "AssertionError" and self.statement:
            return f"{message} at `{self.statement}`"
        match = _CARRIED.search(message)
        return "".join(match.groups("")) if match else message

    @property
    def is_slip(self) -> bool:
        """Whether it is of a kind that code raises by accident."""
        return bool(_SLIP.match(self.words[self.position])) and not self.is_explained

    @property
    def is_explained(self) -> bool:
        """Whether its author raised it on purpose, with a sentence that says why."""
        message = self.message
        # A parser's message says where it stopped, and not in which file, or why.
        is_raised = self.statement.startswith("raise ") and "JSONDecodeError" not in self.statement
        is_raised &= not _CARRIED.search(message[:2000])
        on_purpose = is_raised or bool(_DELIBERATE.match(message) and not _SLIP.match(message))
        return on_purpose and len(message.split()) > _SENTENCE


@dataclass
class _Stream:
    """What one process is in the middle of printing."""

    frames: list[StackFrame] = field(default_factory=list)
    code: dict[int, int] = field(default_factory=dict)  # a line of the traceback: the index of its frame
    statement: str = ""
    begins: int = -1
    follows_frame: bool = False
    is_ignored: bool = False
    last: LoggedError | None = None
    is_linked: bool = False
    is_continued: bool = False
    is_dumping: bool = False  # faulthandler prints the frames after the error, the innermost first
    quoting: LogLine | None = None


class Tracebacks:
    def __init__(self, lines: Mapping[int, LogLine]) -> None:
        self.errors: dict[int, LoggedError] = {}  # exceptions, and stated reasons
        self.complaints: list[int] = []  # other lines that report a failure, and say less
        self.cut_short = -1  # the last line of a traceback that never reaches its exception
        # A frame's line or its source: the error, and how many frames are deeper.
        self.code: dict[int, tuple[LoggedError, int]] = {}
        self._lines = lines
        self._ignored: set[int] = set()
        streams: dict[str, _Stream] = defaultdict(_Stream)
        for position, line in lines.items():
            if not line.quiet:
                self._read(position, line, streams[line.process])

    def _read(self, position: int, line: LogLine, stream: _Stream) -> None:
        text = line.text
        follows_frame, stream.follows_frame = stream.follows_frame, False
        is_continued, stream.is_continued = stream.is_continued, False
        quoting, stream.quoting = stream.quoting, line if _QUOTES.search(text) else None
        is_dumping, stream.is_dumping = stream.is_dumping, text.startswith(("Current thread 0x", "Stack (m"))
        stream.is_ignored |= bool(_IGNORED.match(text))
        if stream.is_ignored:
            self._ignored.add(position)
        if text.startswith("Exception ignored"):
            return
        if match := _FRAME.match(text):
            frame = StackFrame(match[1], int(match[2] or 0) or None, match[3] or "")
            if is_dumping and stream.last:
                stream.last.frames, stream.is_dumping = (*stream.last.frames[:100], frame), True
                return
            stream.code[position] = len(stream.frames)
            stream.frames.append(frame)
            stream.statement, stream.follows_frame, self.cut_short = "", True, position
        elif text.startswith("Traceback"):
            stream.frames, stream.code, stream.begins, self.cut_short = [], {}, position, position
        elif text.startswith(("KeyboardInterrupt", "SystemExit")):
            stream.frames, stream.code, self.cut_short = [], {}, -1
        elif text.startswith(_LINKS):
            stream.is_linked = True
        elif text.startswith(_CODE):
            if follows_frame:
                stream.code[position] = len(stream.frames) - 1
            if text == "^" and stream.last and "CompilationError: at" in stream.last.message:
                stream.quoting = line  # Triton's reason follows the kernel's source
            if text.startswith(("assert ", "raise ")):
                stream.statement = text
                self.cut_short = position if line.loud else self.cut_short
        elif _REASON.search(text):
            self._add_reason(position, text, stream)
        elif _EXCEPTION.search(text):
            self._end_traceback(position, text, stream)
        elif quoting and quoting.loud == line.loud:
            self._add_reason(position, text, stream).is_quoted = True
        elif is_continued and stream.last:
            stream.last.words[position] = text
        elif follows_frame:
            stream.code[position] = len(stream.frames) - 1
        elif (line.loud and not stream.frames) or _COMPLAINT.search(_NONE_FAILED.sub("", text)):
            self.complaints.append(position)

    def _add_reason(self, position: int, text: str, stream: _Stream) -> LoggedError:
        stream.last = self.errors[position] = LoggedError({position: text}, chain=[position], is_reason=True)
        stream.is_continued = text.endswith(":")
        return stream.last

    def _end_traceback(self, position: int, text: str, stream: _Stream) -> None:
        chain = stream.last.chain if stream.last and stream.is_linked else []
        chain.append(position)
        frames = tuple(reversed(stream.frames))
        error = LoggedError({position: text}, frames, stream.statement, stream.begins, chain)
        self.code |= {at: (error, len(frames) - 1 - index) for at, index in stream.code.items()}
        stream.last = self.errors[position] = error
        stream.frames, stream.code, stream.statement, stream.begins = [], {}, "", -1
        stream.is_ignored = stream.is_linked = False
        stream.is_continued, self.cut_short = bool(_CONTINUES.search(text)), -1

    def error_at(self, position: int) -> LoggedError | None:
        """The error that this line states, or is a frame of."""
        return self.code[position][0] if position in self.code else self.errors.get(position)

    def reason_after(self, position: int) -> LoggedError | None:
        following = (self.errors.get(later) for later in range(position + 1, position + _NEAR))
        return next((error for error in following if error and error.is_reason), None)

    def is_inside(self, position: int, outer: int) -> bool:
        """Whether the line at `outer` only announces the error at `position`, or passes it on."""
        error, wrapper = self.errors.get(position), self.errors.get(outer)
        if error is None or error is wrapper:
            return position == outer
        if error.is_reason:
            return abs(position - outer) < _NEAR
        if wrapper:
            return outer in error.chain and position < outer
        return 0 < error.begins - outer <= 2 and self._lines[position].process == self._lines[outer].process

    def was_ignored(self, position: int) -> bool:
        """Whether Python only printed it, as in a destructor or in vLLM's thread for usage statistics."""
        return position in self._ignored

    def interrupts_work(self, position: int) -> bool:
        """Whether it is an exception from other code than that which ends a program."""
        error = self.errors.get(position)
        if error is None or error.is_reason or self.was_ignored(position):
            return False
        if "DeadError" in error.message or error.message.startswith("Fatal Python error"):
            return False
        return not any(_TEARDOWN.search(frame.function) for frame in error.frames)
