"""Runs a command as `pdctl` would, without the second that a new interpreter takes to import it."""

import io
import sys
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from pdctl.cli.main import main


def run(*args, input="", encoding="utf-8"):
    """`encoding` is the terminal's."""
    argv = ["pdctl", *map(str, args)]
    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(input.encode())))
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2))
    with (
        patch.multiple(sys, argv=argv, stdin=stdin, stdout=stdout, stderr=stderr),
        pytest.raises(SystemExit) as end,
    ):
        main()
    printed = (stream.buffer.getvalue().decode(encoding) for stream in (stdout, stderr))
    return CompletedProcess(argv, end.value.code, *printed)
