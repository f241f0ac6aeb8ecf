import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from pdctl.engine.triton_cpu import toolchain_problem
from tests.engine.stand_ins import write_files


def test_no_compiler(tmp_path):
    assert "neither gcc" in toolchain_problem(sys.executable, {"PATH": str(tmp_path), "CC": ""})


@pytest.mark.skipif(
    not (shutil.which("g++") and Path(sysconfig.get_path("include"), "Python.h").exists()),
    reason="needs g++ and Python's headers",
)
def test_a_real_compiler_with_and_without_pythons_headers(tmp_path):
    assert toolchain_problem(sys.executable, {"CC": "gcc"}) is None
    # The real compiler, without the folder of headers that it is given.
    compiler = write_files(tmp_path, {"cc": '#!/bin/sh\nexec gcc "$1" "$2" "$3" -\n'}) / "cc"
    compiler.chmod(0o755)
    assert "Python.h" in toolchain_problem(sys.executable, {"CC": str(compiler)})
