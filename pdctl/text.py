"""Text as users save it, and as it may safely reach a terminal."""

import codecs
import re

_ANSI = re.compile(r"\x1b\[[0-9;?]{0,32}[ -/]?[@-~]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def sniff_encoding(head: bytes) -> str:
    """The encoding of a file that starts with `head`: UTF-8, UTF-16 or UTF-32."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a BOM, mostly-ASCII UTF-16 shows as a zero in every other byte.
    even, odd = head[0:256:2], head[1:256:2]
    if odd.count(0) > len(odd) / 2 and not even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and not odd.count(0):
        return "utf-16-be"
    return "utf-8-sig"


def decode(data: bytes) -> str:
    """A whole file's text, with LF line ends. What is not Unicode is read as Windows-1252."""
    try:
        text = data.decode(sniff_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Without colour codes and control characters, which a terminal would act on."""
    return _CONTROL.sub("", _ANSI.sub("", text))
