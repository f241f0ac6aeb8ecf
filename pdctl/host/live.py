"""What only the running machine can tell: its permissions, and its vendor tools' answers."""

import ctypes
import os
import platform
import shutil
import subprocess

_GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236, "riscv64": 236, "ppc64le": 260, "s390x": 269}
_TOOL_SECONDS = 10
_TOOL_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/local/nvidia/bin", "/usr/lib/wsl/lib")


def may_bind_memory() -> bool:
    """Container profiles forbid the memory policy calls together, so the one that changes nothing tells."""
    number = _GET_MEMPOLICY.get(platform.machine())
    if number is None:
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (number, 0, 0, 0, 0, 0))) == 0)


def ask_tool(name: str, *args: str) -> str:
    """A vendor tool's output, or nothing if it is absent, fails or hangs."""
    program = shutil.which(name) or shutil.which(name, path=os.pathsep.join(_TOOL_FOLDERS))
    if not program:
        return ""
    try:
        result = subprocess.run(
            [program, *args], stdin=subprocess.DEVNULL, capture_output=True, timeout=_TOOL_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.decode(errors="replace")
