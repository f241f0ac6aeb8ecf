"""Text as users save it, and as it may safely reach a terminal."""

import codecs
import json
import re

_ANSI = re.compile(r"\x1b\[[0-9;?]{0,32}[ -/]?[@-~]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def decode(data: bytes) -> str:
    """A whole file's text, with LF line ends. What is not UTF-8, UTF-16 or UTF-32 is Windows-1252."""
    # Statistical detectors misread short files: charset-normalizer takes some ASCII keys for UTF-16.
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Without colour codes and control characters, which a terminal would act on."""
    return _CONTROL.sub("", _ANSI.sub("", text))
