"""Hide secrets in what is printed: by the name they stand under, or by their shape."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

MASK = "***"

_SECRET_ANYWHERE = ("secret", "password", "passwd", "passphrase", "apikey", "authorization")
_SECRET_AT_END = {"token", "key", "keys", "credential", "credentials", "auth", "pass", "pat", "signature"}
_OWNERS = {"hf", "hub", "api", "access", "auth", "private"}
_POINTS_TO_ONE = {"file", "path", "dir", "name", "ref"}
# Before "token", "key" or "pass", each of these makes it a term of the field.
_TERMS = {
    *("bos", "eos", "eot", "eom", "eod", "pad", "unk", "sep", "cls", "mask", "special", "stop", "start"),
    *("begin", "end", "image", "video", "audio", "vision", "think", "thinking", "reasoning", "first"),
    *("last", "next", "per", "max", "min", "num", "sort", "hash", "routing", "partition", "public"),
    *("fusion", "forward", "ignore", "boi", "eoi", "boa", "eoa", "fim", "prefix", "suffix", "cache"),
}
_SWITCHES = {"use", "enable", "disable", "skip", "no", "allow", "require", "add"}
_TEMPLATE_FLAGS = ("--chat-template", "--chat_template")  # prose and code, in which a name means nothing
_ORDINARY_WORDS = {"token", "key", "keys", "auth", "pass", "signature"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|gh[pousr]_[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}\b)"
    r"|\bsk-(?=[\w-]{0,200}[A-Za-z0-9]{12})[\w-]{16,}"
    r"|(?<=://)[^\s/:?#\"']+:[^\s/\"]+(?=@)"  # a password may hold what would otherwise end a host
    r"|(?<=://)[^\s/?#\"']+(?=@)"
)
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{4,}")
_SPECIAL_TOKEN = re.compile(r"""\\?["']?(?:<\S{1,60}>|\[/?[A-Z_]{2,20}\])\\?["']?""")
_KEY_FILE = re.compile(r"""["']?[.~]{0,2}/[\w./-]+\.(?:json|pem|key|crt)["']?""")
_NAME = re.compile(r"(?<![\w-])(?:(--[\w.-]{1,80}) +(?=[^\s-])|([\w-]{1,80})(\\?[\"']?: *|=(?!=)))")
_VALUE = re.compile(
    r"""\[[^\]\n]{1,2048}\]|\\"[^"\n]+\\"|"(?:[^"\\\n]|\\.)+"|'[^'\n]+'|(?:Bearer |Basic )?[^\s"'&]+"""
)
_NUMBER = re.compile(r"-?[0-9.]+(?=[,}\s])")
_NO_SECRET = re.compile(r"[\"']?(?:(?:None|null|[Tt]rue|[Ff]alse)\b|\$[{(A-Z_])")


def is_secret(name: str, value: str = "") -> bool:
    """True for HF_TOKEN and --api-key; false for --max-tokens, api_key_file and eos_token.

    The value, if it is known, can show that it is a switch, a tokenizer's token, or the path of a key.
    """
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _POINTS_TO_ONE:
        return False
    if value.lower() in ("0", "1", "true", "false") and not _SWITCHES.isdisjoint(words):
        return False
    has_phrase = any(a in _OWNERS and b in ("token", "key") for a, b in pairwise(words))  # HF_TOKEN_READ
    if has_phrase or any(word.endswith(_SECRET_ANYWHERE) for word in words):
        return True
    is_term = (len(words) > 1 and words[-2] in _TERMS) or _KEY_FILE.fullmatch(value)
    if words[-1].endswith("token"):
        return not (is_term or _SPECIAL_TOKEN.fullmatch(value))
    return words[-1] in _SECRET_AT_END and not is_term


def mask_env(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: MASK if value and is_secret(name, value) else mask_text(value) for name, value in env.items()
    }


def mask_argv(argv: Iterable[str]) -> list[str]:
    masked = []
    flag = ""  # the one whose values follow: --api-key takes several
    for word in argv:
        name, equals, value = word.partition("=")
        if is_flag := word.startswith("--"):
            flag = "" if equals else name
        if (name if is_flag else flag) in _TEMPLATE_FLAGS:
            masked.append(_SHAPES.sub(MASK, word))
        elif not is_flag and is_secret(flag, word):
            masked.append(MASK)
        elif value and re.fullmatch(r"[\w.-]+", name) and is_secret(name, value):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(word))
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
        if value and not _NO_SECRET.match(value[0]) and is_secret(name, value[0]):
            pieces += [text[done : value.start()], f'"{MASK}"' if value.re is _NUMBER else _hide(value[0])]
            done = value.end()
    return _SHAPES.sub(MASK, _BEARER.sub(MASK, "".join([*pieces, text[done:]])))


def _hide(value: str) -> str:
    """Keeps the quotes, so that masked JSON is still JSON."""
    if value.startswith("["):
        return f'["{MASK}"]'
    quote = next((quote for quote in ('\\"', '"', "'") if value.startswith(quote)), "")
    return quote + MASK + quote
