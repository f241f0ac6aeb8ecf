"""Ask the engine's interpreter, in a process that may crash or hang.

A probe is a file in probes/ that stands alone, runs on any Python 3.8 or later, and prints its answers
as JSON objects, one a line. Each is printed as soon as it is known, so a crash loses only the later ones.
"""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PROBES = Path(__file__).parent / "probes"
_MARK = "pdctl-answer "  # libraries print too


@dataclass(frozen=True)
class Reply:
    answers: dict[str, Any]
    output: str
    status: int | None  # negative for a signal; None if it ran out of time

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:500]


def run_probe(
    python: str,
    name: str,
    *args: str,
    timeout: float | None,
    library_dirs: Sequence[str] = (),
    env: Mapping[str, str] = {},
    shown: bool = False,
) -> Reply:
    argv = [python, str(_PROBES / f"{name}.py"), *args]
    return run_command(argv, timeout=timeout, library_dirs=library_dirs, env=env, shown=shown)


def run_command(
    argv: Sequence[str],
    *,
    timeout: float | None,
    library_dirs: Sequence[str] = (),
    env: Mapping[str, str] = {},
    shown: bool = False,
    cwd: str | None = None,
) -> Reply:
    """With `shown`, its stderr is ours."""
    env = {**os.environ, **env}
    if library_dirs:
        env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*library_dirs, env.get("LD_LIBRARY_PATH")]))
    try:
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if shown else subprocess.STDOUT,
            env=env,
            start_new_session=timeout is not None,  # one with no limit must end with our terminal
        )
    except OSError as error:
        return Reply({}, str(error), 126)
    with process:
        try:
            output, status = process.communicate(timeout=timeout)[0], process.returncode
        except subprocess.TimeoutExpired as expired:
            output, status = expired.output or b"", None
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    answers: dict[str, Any] = {}
    rest = []
    for line in output.decode(errors="replace").splitlines():
        if _MARK in line:
            with contextlib.suppress(ValueError):  # cut short by a crash
                answers.update(json.loads(line.partition(_MARK)[2]))
        else:
            rest.append(line)
    return Reply(answers, "\n".join(rest), status)
