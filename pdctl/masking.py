"""Hide secrets in what is printed: by the name they stand under, or by their shape."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

MASK = "***"

_SECRET_ANYWHERE = ("secret", "password", "passwd", "passphrase", "apikey", "authorization")
_SECRET_AT_END = {"token", "key", "keys", "credential", "credentials", "auth", "pass", "pat", "signature"}
_OWNERS = {"hf", "hub", "api", "access", "auth", "private"}
_POINTS_TO_ONE = {"file", "path", "dir", "name", "ref"}
_ORDINARY_WORDS = {"token", "key", "keys", "auth", "pass", "signature"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,}|gh[pousr]_[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}\b)"
    r"|(?<=\bBearer )[\w.~+/=-]{4,}"
    r"|(?<=://)[^\s/:?#\"']+:[^\s/\"]+(?=@)"  # a password may hold what would otherwise end a host
    r"|(?<=://)[^\s/?#\"']+(?=@)"
)
_NAME = re.compile(r"(?<![\w-])(?:(--[\w.-]{1,80}) +(?=[^\s-])|([\w-]{1,80})(\\?[\"']?: *|=(?!=)))")
_VALUE = re.compile(
    r"""\[[^\]\n]{1,2048}\]|\\"[^"\n]+\\"|"(?:[^"\\\n]|\\.)+"|'[^'\n]+'|(?:Bearer |Basic )?[^\s"'&]+"""
)
_NUMBER = re.compile(r"-?[0-9.]+(?=[,}\s])")
_NO_SECRET = re.compile(r"[\"']?(?:(?:None|null|[Tt]rue|[Ff]alse)\b|\$[{(A-Z_])")


def is_secret(name: str) -> bool:
    """True for HF_TOKEN and --api-key; false for --max-tokens and api_key_file."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _POINTS_TO_ONE:
        return False
    ends_as_one = words[-1] in _SECRET_AT_END or words[-1].endswith("token")
    has_phrase = any(a in _OWNERS and b in ("token", "key") for a, b in pairwise(words))  # HF_TOKEN_READ
    return ends_as_one or has_phrase or any(word.endswith(_SECRET_ANYWHERE) for word in words)


def mask_env(env: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK if value and is_secret(name) else mask_text(value) for name, value in env.items()}


def mask_argv(argv: Iterable[str]) -> list[str]:
    masked = []
    after_secret_flag = False  # --api-key takes several values
    for word in argv:
        name, equals, value = word.partition("=")
        is_flag = word.startswith("--")
        if after_secret_flag and not is_flag:
            masked.append(MASK)
        elif value and re.fullmatch(r"[\w.-]+", name) and is_secret(name):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(word))
        if is_flag:
            after_secret_flag = not equals and is_secret(name)
    return masked


def mask_text(text: str) -> str:
    """Masks `NAME=value`, `"name": "value"`, `--name value`, logins in URLs, and well-known tokens."""
    pieces, done = [], 0
    for match in _NAME.finditer(text):
        name = match[1] or match[2]
        is_prose = name.lower() in _ORDINARY_WORDS and (match[3] or "").startswith(":")
        if match.start() < done or is_prose or not is_secret(name):
            continue
        is_json = (match[3] or "").startswith('":')
        value = (is_json and _NUMBER.match(text, match.end())) or _VALUE.match(text, match.end())
        if value and not _NO_SECRET.match(value[0]):
            pieces += [text[done : value.start()], f'"{MASK}"' if value.re is _NUMBER else _hide(value[0])]
            done = value.end()
    return _SHAPES.sub(MASK, "".join([*pieces, text[done:]]))


def _hide(value: str) -> str:
    """Keeps the quotes, so that masked JSON is still JSON."""
    if value.startswith("["):
        return f'["{MASK}"]'
    quote = next((quote for quote in ('\\"', '"', "'") if value.startswith(quote)), "")
    return quote + MASK + quote
