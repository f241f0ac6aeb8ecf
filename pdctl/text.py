"""Text as users save it, and as it may safely reach a terminal."""

import json
import logging
import re

_ANSI = re.compile(r"\x1b\[[0-9;?]{0,32}[ -/]?[@-~]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

logging.getLogger("bs4.dammit").disabled = True  # it would print a line about empty and damaged files


def sniff_encoding(head: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, for a stream that starts with `head`. A bad byte does not change it."""
    # A leading run of control bytes, as in a log that was truncated while open, says nothing about it.
    return json.detect_encoding(re.sub(rb"^[\0-\x08]{4,}", b"", head))


def decode(data: bytes) -> str:
    """A whole file's text, with LF line ends. What is not Unicode is read as Windows-1252."""
    from bs4.dammit import UnicodeDammit  # slow to import

    # It takes the first encoding that fits. Statistical detectors misread short files.
    text = UnicodeDammit(data, user_encodings=[sniff_encoding(data), "cp1252"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Without colour codes and control characters, which a terminal would act on."""
    return _CONTROL.sub("", _ANSI.sub("", text))
