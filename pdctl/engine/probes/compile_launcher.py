"""Compiles the start of a kernel launcher, with the compiler and the headers that triton-cpu would take."""

import json
import os
import shutil
import subprocess
import sysconfig

SOURCE = "#include <cstddef>\n#include <Python.h>\n"


def problem() -> str:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        return f"the compiler {compiler} does not exist" if compiler else "neither gcc nor clang is on PATH"
    headers = sysconfig.get_paths("posix_prefix")["include"]
    command = [compiler, "-x", "c++", "-fsyntax-only", f"-I{headers}", "-"]
    result = subprocess.run(command, input=SOURCE, capture_output=True, text=True, errors="replace")
    if not result.returncode:
        return ""
    errors = [line for line in result.stderr.splitlines() if "error" in line]
    return errors[0].replace("<stdin>", compiler) if errors else f"{compiler} can't compile C++"


if __name__ == "__main__":
    print("\npdctl-answer", json.dumps({"problem": problem()}))
