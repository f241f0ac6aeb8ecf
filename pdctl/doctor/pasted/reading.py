"""Files of any size and encoding, as blocks of plain text."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

from pdctl.errors import BadInputError

BLOCK = 2**16
_OVERLAP = 1000  # where a line is longer than a block, so that no message is cut in two
# Colour codes, also where the escape character was spelled out or lost.
_COLOUR = re.compile(r"(?:\x1b|ESC|\^\[|\\x1b|\\u001b|[\\#]033|[␛\ufffd])\[[0-9;?]{0,32}[A-Za-z]")
_BARE_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,4}m")
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
FIX = "Give a vLLM log, the output of `vllm collect-env` or `pip list`, or a `vllm serve` command."


def read_blocks(name: str) -> Iterator[str]:
    """The text of a file, which may be gzipped, or of standard input if `name` is `-`."""
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
            stream = cast(BinaryIO, raw)
            if cast(io.BufferedReader, raw).peek(2).startswith(b"\x1f\x8b"):
                stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=raw)))
            yield from whole_lines(_decoded(stream, "standard input" if name == "-" else name))
    except (OSError, EOFError, zlib.error) as error:
        raise BadInputError(f"can't read {name}: {getattr(error, 'strerror', None) or error}", FIX) from None


def split_text(text: str) -> Iterator[str]:
    pieces = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
    return whole_lines(piece.encode(errors="replace").decode() for piece in pieces)


def _decoded(stream: BinaryIO, name: str) -> Iterator[str]:
    data = stream.read(BLOCK)
    # A log that was truncated while open starts with zeros, which say nothing about its encoding.
    encoding = json.detect_encoding(re.sub(rb"^[\0-\x08]{4,}", b"", data))
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    head = decoder.decode(data, final=len(data) < BLOCK)
    if len(_CONTROL.findall(head)) > len(head) / 5:
        raise BadInputError(f"{name} is not text", FIX)
    yield head
    while data := stream.read(BLOCK):
        yield decoder.decode(data)


def whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """The same text without colour codes, in blocks that end where lines do."""
    rest = ""
    for piece in pieces:
        text = rest + piece.replace("\0", "")
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        block, _, rest = text.rpartition("\n")
        if len(rest) > BLOCK:
            block, rest = text, rest[-_OVERLAP:]
        yield _COLOUR.sub("", block) if "\x1b" in block else block
    yield rest


def without_colour(line: str) -> str:
    return _BARE_COLOUR.sub("", _COLOUR.sub("", line))
