"""The part of a log that can matter, in bounded memory."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from pdctl.doctor.facts import LogLine
from pdctl.doctor.pasted.records import records
from pdctl.doctor.patterns import PatternSet

WHOLE = 2**19  # this many characters from the start are kept as they are
_TAIL = 200  # and this many lines from the end
_SAMPLES = 12  # of the lines between, this many for each pattern
_CONTEXT = 4  # each with the lines before it, which name the frame that raised it


def excerpt(blocks: Iterable[str], patterns: PatternSet) -> list[LogLine]:
    lines: list[LogLine] = []
    sampler = _Sampler(patterns)
    held: deque[str] = deque()
    size = 0
    for block in blocks:
        if size < WHOLE:
            size += len(block)
            lines += _records(block.split("\n"))
        elif block:
            held.append(block)
            if len(held) > 2:
                lines += sampler.sample(held.popleft())
    ending = "\n".join(held).split("\n")
    return [*lines, *sampler.sample("\n".join(ending[:-_TAIL])), *_records(ending[-_TAIL:])]


def _records(raw_lines: Iterable[str]) -> Iterator[LogLine]:
    return (line for raw in raw_lines for line in records(raw))


class _Sampler:
    """Keeps the first few lines that match each pattern. Most blocks cost one pass of the automaton."""

    def __init__(self, patterns: PatternSet) -> None:
        self._patterns = patterns
        self._kept: Counter[tuple[str, bool]] = Counter()
        self._seen: set[int] = set()

    def sample(self, block: str) -> Iterator[LogLine]:
        if not self._is_wanted(block, quiet=False):
            return
        raw_lines = block.split("\n")
        # Lines that differ only in times, counts and ids are the same line. An access log has little else.
        shapes = list(map(hash, block.encode().translate(None, b"0123456789abcdef").split(b"\n")))
        fresh = [index for index, shape in enumerate(shapes) if shape not in self._seen]
        if not self._is_wanted("\n".join(raw_lines[index] for index in fresh), quiet=False):
            return
        done = 0
        for index in fresh:
            raw = raw_lines[index]
            if not (self._is_wanted(raw, quiet=False) and self._is_new(shapes[index])):
                continue
            if kept := [line for line in records(raw) if self._take(line)]:
                yield from _records(text[:2000] for text in raw_lines[max(done, index - _CONTEXT) : index])
                yield from kept
                done = index + 1

    def _is_wanted(self, text: str, *, quiet: bool) -> bool:
        return any(self._kept[pattern, quiet] < _SAMPLES for pattern in self._patterns.found_in(text))

    def _is_new(self, shape: int) -> bool:
        if len(self._seen) > 100_000:
            self._seen.clear()
        before = len(self._seen)
        self._seen.add(shape)
        return len(self._seen) > before

    def _take(self, line: LogLine) -> bool:
        text = f"ERROR {line.text}" if line.loud else line.text
        wanted = self._is_wanted(text, quiet=line.quiet)
        self._kept.update((pattern, line.quiet) for pattern in self._patterns.found_in(text))
        return wanted
