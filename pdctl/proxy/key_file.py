"""The text of a key file. A key must look random, since a stray word taken for one would let anyone in."""

import re

from pdctl.errors import BadInputError
from pdctl.units import KIB

MAX_KEY = 4 * KIB
MAX_NAME = 100

_FIX = (
    "Give one random key a line, such as `openssl rand -hex 24` makes, of 4 KiB at most. "
    "A tab and a name may follow it. Start any other line with `#`."
)
_COMMENT = re.compile(r"^\s*#.*|\s#(\s.*)?$")
# RFC 6750's bearer token, unless it has been commented out as in another language.
_TOKEN = re.compile(r"(?!//|--)[\w.~+/-]{16,}=*|sk-[\w-]+", re.ASCII)
_NO_WORD = re.compile(r"^sk-|[\da-f]{16}|[\da-f]{8}(-[\da-f]{4}){3}|[a-z\d]{20}", re.IGNORECASE)
_RUNS = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")
_PASSWORD = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?!.*://)[!-~]{16,}")
_PASSWORD_RUNS = re.compile(r"[A-Z]?[a-z]+|\d+|(.)\1*")
# Spaces, quotes, a variable's name, or another cell.
_AROUND_KEY = re.compile(r"""\s|^["'`]|["'`]$|^[A-Za-z_]+[=,;]|[,;][A-Za-z]*$""")


def parse_keys(text: str, source: str) -> dict[str, str]:
    """Each key with its name or "". No error quotes a line, which may hold a key."""
    is_lone = "\n" not in text.strip()
    keys: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        key, name = key_on(line)
        if not key:
            continue
        if not (_is_key(key) or (is_lone and not name and _is_lone_key(key))):
            problem = "does not start with a key: 16 or more random characters, with no text around them"
        elif len(name) > MAX_NAME or not name.isprintable():
            problem = f"has a bad name: use up to {MAX_NAME} printable characters, and no second tab"
        elif keys.setdefault(key, name) != name:
            problem = "repeats a key under another name"
        else:
            continue
        raise BadInputError(f"line {number} of {source} {problem}", _FIX)
    if not keys:
        raise BadInputError(f"{source} does not hold an API key, apart from comments", _FIX)
    return keys


def key_on(line: str) -> tuple[str, str]:
    """What stands for the key and its name, unchecked. Both are empty for a comment."""
    key, _, name = _COMMENT.sub("", line).strip().partition("\t")
    return key.strip(), name.strip()


def shown_names(keys: dict[str, str]) -> dict[str, str]:
    """By key. One that has no name, or a name that may be a key, goes by its number."""
    shown = {}
    for number, (key, name) in enumerate(keys.items(), 1):
        is_secret = any(word in keys or is_generated(word) for word in name.split())
        shown[key] = name if name and not is_secret else f"#{number}"
    return shown


def is_generated(text: str) -> bool:
    """Random text keeps changing between digits, capitals and small letters. Words do so seldom."""
    words = (word.lower() if word.isupper() else word for word in re.findall(r"[A-Za-z\d]+", text))
    changes = sum(len(_RUNS.findall(word)) - 1 for word in words)
    return changes >= 5 or bool(_NO_WORD.search(text))


def _is_key(text: str) -> bool:
    return len(text) <= MAX_KEY and (_is_token(text) or _is_password(text))


def _is_token(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text)) and is_generated(text)


def _is_password(text: str) -> bool:
    """As a password manager makes them, with any symbols. Not a token with quotes or other text around it."""
    if not _PASSWORD.fullmatch(text) or text.startswith(("//", "--", "**", ";")):
        return False
    is_varied = is_generated(text) or len(_PASSWORD_RUNS.findall(text)) >= 0.6 * len(text)
    is_random = is_varied and len(set(text)) >= 12
    return is_random and not any(map(_is_token, re.split(r"""["'`,;:=|<>()\[\]{}]""", text)))


def _is_lone_key(text: str) -> bool:
    """All that was given must be meant as the key, unless a key is only a part of it."""
    is_printable = len(text) <= MAX_KEY and text.isascii() and text.isprintable()
    return is_printable and not any(map(_is_token, _AROUND_KEY.split(text)))
