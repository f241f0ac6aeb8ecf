"""A pasted line as the records that a program wrote, whatever was put round them or lost between.

Every repetition here is bounded, so that no line is slow.
"""

import html
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

from pdctl.doctor.log_line import LogLine
from pdctl.doctor.pasted.reading import without_colour
from pdctl.text import printable

_LONGEST, _OVERLAP = 8000, 400
_NARROWEST = 78  # of terminals
_LEVEL = r"DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_PROCESS = (
    r"\([\w:.<> =-]{0,60}pid=\d{1,9}[^()]{0,60}\)|\((?:EngineCore|Worker|VllmWorker|APIServer)\w{0,30}\)"
)
_PREFIXES = (
    r">|│|\|(?= )|```\w{0,10}|`|</?(?:details|summary|code|pre)>",  # Markdown, and exception groups
    r"(?P<interrupt>\^C)",
    rf"(?P<process>{_PROCESS}|\[(?:rank|default)\d{{1,5}}\]:)",  # vLLM, Ray and torch
    r"\[(?:pod/)?(?P<pod>[\w.-]{1,100}/[\w./-]{1,100})\]",  # kubectl --prefix
    rf"\[?\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?\]?"
    r"(?: [\w.-]{1,64} [\w.@-]{1,64}\[\d{1,9}\]:)?",
    r"std(?:out|err) [FP](?= )",  # CRI
    rf"[A-Z][a-z]{{2}} {{1,2}}\d{{1,2}} {_CLOCK} "  # the journal
    r"[\w.-]{1,64} [\w.@-]{1,64}(?:\[\d{1,9}\])?:",
    rf"(?:{_CLOCK} )?(?P<container>[a-z][\w.-]{{0,62}}) {{1,30}}\|(?= |$)",  # compose, and pdctl logs
    rf"(?:- )?\[?(?P<level>{_LEVEL})\b\]?:?(?: \d\d-\d\d {_CLOCK})?",
    r"\[?[\w./-]{1,120}\.py(?::\d{1,6})?\]",
)
_PREFIX = re.compile(rf"\s{{0,80}}(?:{'|'.join(_PREFIXES)})")
_TIME = re.compile(r"(\d\d)-?(\d\d)[T ](\d\d):(\d\d):(\d\d)(?:[.,](\d{3}))?")
_NATIVE_TIME = re.compile(r"\[?[IWEF]\d{4,8} [\d:.]{8,12}")  # NIXL, Mooncake and torch
# Where a new record starts, in text that lost its line breaks.
_NEXT_RECORD = re.compile(
    rf"(?<!\w)(?:{_PROCESS})|(?:{_LEVEL})(?: \d\d-\d\d \d\d:| \[\w{{1,40}}\.py|:  )"
    r"|(?<= )(?<!UCX )(?<!UCX  )(?:INFO|ERROR|WARNING) (?=[A-Z][a-zI])"
    r'|Traceback \(most recent|File "[^"]{1,300}", (?:line|in) |\[(?:pip3?|conda)\] |(?<= )\$ (?=[a-z])'
    r"|\[\d{10}\.\d{6}\] |(?<= )(?:\[W|[EWI])\d{3,8} \d\d:\d\d:|(?<= )\w{1,30}\.c:\d{1,5} {1,9}UCX "
    r"|(?<=[^:`(]\s)(?<!with )(?<!rror )(?<! to )(?<!like )[\w.]{1,80}(?:Error|Exception): "
    r"|(?<= )AssertionError(?= |$)"
)
_QUIET = re.compile(
    r"[a-z]Warning: |UCX {1,9}(?:WARN|INFO|DIAG|DEBUG)|CCL_(?:WARN|INFO)|CCL INFO|^\[?[IW]\d{3,8} "
    # Logged as errors, by programs that then go on.
    r"|^Error retrieving (?:safetensors|\w{1,20}.{0,360}retrying \d)|Unable to register cu[A-Z]{3,4} factory"
    r"|pip's dependency resolver does not|^Cannot use FA version"
    r"|shmget\(size=\d{1,20} flags=0x[89a-f]\w\w\).{0,100}not permitted"
    r"|^TBE Subprocess.{0,60}main process disappeared|^Failed to import vllm_ascend_C"
)
# These quote errors that are no fault: advice, users' prompts, and searches for optional parts.
_HEARSAY = re.compile(
    r"Found ulimit of|(?:Received r|R)equest \S{1,200}(?: details)?: prompt"
    r"|\w{1,10} platform is not available because: No module named"
    r"|.{0,120}NCCL INFO.{0,200}cannot open shared"
)
_MARKDOWN_ESCAPE = re.compile(r"\\([_*\[\]#>|])")
_TYPOGRAPHY = str.maketrans("‘’“”\xa0\t", "''\"\"  ", "\ufeff\u200b")


def records(raw: str) -> Iterator[LogLine]:
    for text in _unwrapped(raw).split("\n"):
        text = _MARKDOWN_ESCAPE.sub(r"\1", printable(without_colour(text)).translate(_TYPOGRAPHY))
        if "&quot;" in text or "&#" in text or "&gt;" in text:
            text = html.unescape(re.sub(r"&#\d{8,}", "", text))
        yield from _split(text)


def rejoined(raw_lines: Sequence[str]) -> Sequence[str]:
    """The lines as they were written, where a terminal broke them at its width."""
    width = max(map(len, raw_lines), default=0)
    rests = {
        index
        for index, (line, rest) in enumerate(pairwise(raw_lines), 1)
        if len(line) >= width - 1 >= _NARROWEST and not _PREFIX.match(rest) and line[:8] != rest[:8]
    }
    # One such line may be chance. Several that end in mid-sentence are not.
    if sum(bool(re.match(" ?[a-z_]", raw_lines[index])) for index in rests) < 2:
        return raw_lines
    return "".join(("" if index in rests else "\n") + line for index, line in enumerate(raw_lines)).split(
        "\n"
    )


def _unwrapped(raw: str) -> str:
    """The message of a JSON log record, as Docker and log collectors store them."""
    if raw.startswith('{"'):
        try:
            record = json.loads(raw)
        except (ValueError, RecursionError):
            return raw
        for key in ("log", "message", "MESSAGE", "msg"):
            if isinstance(record.get(key), str):
                return f"{str(record.get('level', '')).upper()[:10]} {record[key]}"
    return raw.replace("\\n", "\n").replace('\\"', '"') if "last):\\n" in raw else raw


def _split(text: str) -> Iterator[LogLine]:
    start, process, log = 0, "", ""
    while start < len(text):
        head = start
        named: dict[str, str] = {}
        while prefix := _PREFIX.match(text, start):
            start = prefix.end()
            named |= {name: value for name, value in prefix.groupdict().items() if value}
        indent = len(text[start : start + 80]) - len(text[start : start + 80].lstrip())
        following = _NEXT_RECORD.search(text, start + indent + 1)
        end = following.start() if following else len(text)
        body = text[start:end].strip()
        native = _NATIVE_TIME.match(body)
        time = _time(text[head:start] + (native[0] if native else ""))
        body_start, start = start, end
        level = named.get("level", "")
        process = named.get("process", process if head == body_start else "").strip("()[]:")
        log = named.get("container") or named.get("pod") or log
        if "interrupt" in named:
            yield LogLine("^C", quiet=True, process=process, time=time, log=log)
        if _HEARSAY.match(body):
            continue
        quiet = level in ("DEBUG", "INFO", "WARNING", "WARN") or bool(_QUIET.search(body, 0, 400))
        for offset in range(0, len(body), _LONGEST - _OVERLAP):
            piece = body[offset : offset + _LONGEST]
            yield LogLine(piece, quiet, level in ("ERROR", "CRITICAL"), process, time, log)


def _time(prefixes: str) -> datetime | None:
    """The innermost: the program's own clock, where a collector has put its time before it."""
    for *parts, milliseconds in reversed(_TIME.findall(prefixes)):
        month, day, hour, minute, second = map(int, parts)
        with suppress(ValueError):
            return datetime(
                2000, month, day, hour, minute, second, int(milliseconds or 0) * 1000
            )  # a leap year
    return None
