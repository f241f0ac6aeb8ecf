"""The part of a log that can matter, in bounded memory."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from pdctl.doctor.log_line import LogLine
from pdctl.doctor.log_timeline import MILESTONES
from pdctl.doctor.matching import all_patterns
from pdctl.doctor.pasted.config_file import config_lines
from pdctl.doctor.pasted.records import records, rejoined
from pdctl.doctor.patterns import PatternSet

WHOLE = 2**19  # this many characters from the start are kept as they are
_CONFIG = 2**15  # a `--config` file is shorter than this
_TAIL = 200  # and this many lines from the end
_SAMPLES = 12  # of the lines between, this many for each pattern
_CONTEXT = 4  # each with the lines before it, which name the frame that raised it
_MILESTONES = 1000  # and this many starts and stops, which say what the other lines belong to
_HEADING = re.compile(
    r"[#*= >-]{0,9}(?:the |on )?((?:prefill(?:er)?|decoder?)(?:[-_]?\d{1,3})?(?:\.\w{3})?)(?:'s)?"
    r"(?: (?:node|instance|side|worker|server|pod|logs?|output|error)){0,3}[:*= <]{0,9}",
    re.IGNORECASE,
)


def read_log(name: str, blocks: Iterable[str]) -> list[LogLine]:
    """Its lines, each with the name of its log. Prefixes and headings divide a text that holds several."""
    lines = _excerpt(blocks)
    # Code such as `a | b` looks like a prefix too, but not before a log's record.
    prefixes = {line.log for line in lines if line.quiet or line.loud or line.process} - {""}
    named = []
    for line in lines:
        if len(prefixes) > 1:
            name = line.log if line.log in prefixes else name
        elif not (line.quiet or line.loud or line.process) and (heading := _HEADING.fullmatch(line.text)):
            name = heading[1].lower()
        named.append(replace(line, log=name))
    return named


def _excerpt(blocks: Iterable[str]) -> list[LogLine]:
    lines: list[LogLine] = []
    head = ""
    sampler = _Sampler()
    held: deque[str] = deque()
    size = 0
    for block in blocks:
        if size < WHOLE:
            size += len(block)
            head += f"{block}\n" if size < _CONFIG else ""
            lines += _records(rejoined(block.split("\n")))
        elif block:
            held.append(block)
            if len(held) > 2:
                lines += sampler.sample(held.popleft())
    ending = "\n".join(held).split("\n")
    return [
        *_records(config_lines(head)),
        *lines,
        *sampler.sample("\n".join(ending[:-_TAIL])),
        *_records(ending[-_TAIL:]),
    ]


def _records(raw_lines: Iterable[str]) -> Iterator[LogLine]:
    return (line for raw in raw_lines for line in records(raw))


class _Sampler:
    """Keeps the first few lines that match each pattern. Most blocks cost one pass of the automaton."""

    def __init__(self) -> None:
        self._patterns = all_patterns()
        self._kept: Counter[tuple[str, bool]] = Counter()
        self._seen: set[int] = set()
        self._milestones, self._milestones_left = PatternSet(MILESTONES), _MILESTONES

    def sample(self, block: str) -> Iterator[LogLine]:
        if not self._is_milestone(block):
            yield from self._sample(block)
            return
        for is_milestone, group in groupby(block.split("\n"), self._is_milestone):
            raw_lines = list(group)
            self._milestones_left -= is_milestone * len(raw_lines)
            yield from _records(raw_lines) if is_milestone else self._sample("\n".join(raw_lines))

    def _is_milestone(self, text: str) -> bool:
        return self._milestones_left > 0 and bool(self._milestones.found_in(text))

    def _sample(self, block: str) -> Iterator[LogLine]:
        if not self._is_wanted(block):
            return
        raw_lines = block.split("\n")
        # Lines that differ only in times, counts and ids are the same line. An access log has little else.
        shapes = list(map(hash, block.encode().translate(None, b"0123456789abcdef").split(b"\n")))
        fresh = [index for index, shape in enumerate(shapes) if shape not in self._seen]
        if not self._is_wanted("\n".join(raw_lines[index] for index in fresh)):
            return
        done = 0
        for index in fresh:
            raw = raw_lines[index]
            if not (self._is_wanted(raw) and self._is_new(shapes[index])):
                continue
            if kept := [line for line in records(raw) if self._take(line)]:
                yield from _records(text[:2000] for text in raw_lines[max(done, index - _CONTEXT) : index])
                yield from kept
                done = index + 1

    def _is_wanted(self, text: str, *, quiet: bool = False) -> bool:
        return any(self._kept[pattern, quiet] < _SAMPLES for pattern in self._patterns.found_in(text))

    def _is_new(self, shape: int) -> bool:
        if len(self._seen) > 100_000:
            self._seen.clear()
        is_new = shape not in self._seen
        self._seen.add(shape)
        return is_new

    def _take(self, line: LogLine) -> bool:
        text = f"ERROR {line.text}" if line.loud else line.text
        wanted = self._is_wanted(text, quiet=line.quiet)
        self._kept.update((pattern, line.quiet) for pattern in self._patterns.found_in(text))
        return wanted
