"""The text of a key file. Any word may be a key, so stray text is refused: it would let anyone in."""

import re

from pdctl.errors import BadInputError
from pdctl.units import KIB

MAX_KEY = 4 * KIB
MAX_NAME = 100

_FIX = (
    "Give one key a line, in printable ASCII and of 4 KiB at most. A tab and a name may follow it. "
    "Start any other line with `#`."
)
_COMMENT = re.compile(r"^\s*#.*|\s#(\s.*)?$")
# Rules, fences, sections, labels, and other languages' comments.
_MARKUP = re.compile(r"[\W_]+|(```|~~~|//|/\*|--|;|<!--).*|\[.*\]|<.*>|\*.*\*|[A-Za-z_-]+:")
_HEADING = re.compile(r"((api|access|secret|client|user|key|token|name)s?[\W_]*)+", re.IGNORECASE)
_TITLE = re.compile(r"[A-Z][A-Za-z]*([_-][A-Za-z]+)*")
# A generated key in quotes, in a variable's assignment, or in a row of cells.
_LONG = r"[\w+/=.~-]{16,}"
_WRAPPED = re.compile(rf"([\"'`]).*\1[,;]?|[A-Z_]+={_LONG}|(.*[,;|])?{_LONG}[,;|].*|.*[,;|]{_LONG}")
_TYPED_KEY = re.compile(r"sk-\S+|(?=.*\d)[^\s@]{16,}|(?=.*(secret|key|token))[^\s@]{12,}")
_RUNS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")


def parse_keys(text: str, source: str) -> dict[str, str]:
    """Each key with its name or "". No error quotes a line, which may hold a key."""
    lines = {number: _COMMENT.sub("", line) for number, line in enumerate(text.split("\n"), 1)}
    lines = {number: line for number, line in lines.items() if line.strip()}
    if not lines:
        raise BadInputError(f"{source} does not hold an API key, apart from comments", _FIX)
    is_lone = len(lines) == 1
    has_generated = any(map(is_generated, " ".join(lines.values()).split()))
    keys: dict[str, str] = {}
    for number, line in lines.items():
        key, _, name = map(str.strip, (line.strip() if is_lone else line).partition("\t"))
        problem = _problem(key, name, is_lone=is_lone, has_generated=has_generated)
        if not problem and keys.setdefault(key, name) != name:
            problem = "repeats a key under another name"
        if problem:
            raise BadInputError(f"line {number} of {source} {problem}", _FIX)
    return keys


def _looks_like_key(text: str) -> bool:
    return is_generated(text) or bool(_TYPED_KEY.fullmatch(text))


def is_generated(text: str) -> bool:
    """Random text keeps changing between digits, capitals and small letters. Words do so seldom."""
    changes = sum(len(_RUNS.findall(word)) - 1 for word in re.findall(r"[A-Za-z\d]+", text))
    return changes >= 5 and " " not in text


def _problem(key: str, name: str, *, is_lone: bool, has_generated: bool) -> str:
    is_title = has_generated and _TITLE.fullmatch(key) and not is_generated(key)
    is_heading = _HEADING.fullmatch(key) and (not name or _HEADING.fullmatch(name) or has_generated)
    problems = {
        "does not hold an API key": not (0 < len(key) <= MAX_KEY and key.isascii() and key.isprintable()),
        # A lone key may be a phrase, but a name after a space must not become part of a key.
        "has a space in its key": " " in key and (not is_lone or any(map(_looks_like_key, key.split()))),
        "seems to have the name before the key": (_looks_like_key(name) and not _looks_like_key(key))
        or (is_generated(name) and not is_generated(key) and len(name) > len(key)),
        "is a heading or markup, not a key": _MARKUP.fullmatch(key)
        or (not is_lone and (is_title or is_heading)),
        "has quotes or other text around its key": len(key) <= 512 and _WRAPPED.fullmatch(key),
        "has more than a key and a name": "\t" in name,
        f"has a bad name: use up to {MAX_NAME} printable characters": len(name) > MAX_NAME
        or not name.isprintable(),
    }
    return next((problem for problem, is_present in problems.items() if is_present), "")
