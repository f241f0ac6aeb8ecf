"""Whether vLLM's native ops load. vLLM itself only logs a failure, and dies later of a missing op."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from pdctl.engine.probe import run_probe


@dataclass(frozen=True)
class NativeOps:
    ok: bool
    extension: str | None = None  # such as vllm._C_AVX2; None if torch itself did not load
    error: str | None = None
    missing_ops: tuple[str, ...] = ()
    signal: str | None = None  # such as SIGILL, if the probe crashed


def probe_native_ops(python: str, library_dirs: Sequence[str] = (), *, timeout: float = 120) -> NativeOps:
    reply = run_probe(python, "native_ops", timeout=timeout, library_dirs=library_dirs)
    extension, error = reply.answers.get("extension"), reply.answers.get("error")
    missing = tuple(reply.answers.get("missing_ops", ()))
    if error:
        return NativeOps(False, extension, error, missing)
    if missing:
        return NativeOps(False, extension, f"{extension} lacks the ops {', '.join(missing)}", missing)
    if reply.answers.get("finished"):
        return NativeOps(True, extension)
    subject = extension or "torch"
    if reply.status is None:
        return NativeOps(False, extension, f"loading {subject} did not end in {timeout:g} s")
    if reply.status < 0:
        name = next((known.name for known in signal.Signals if known == -reply.status), str(-reply.status))
        return NativeOps(False, extension, f"loading {subject} crashed with {name}", signal=name)
    return NativeOps(False, extension, reply.last_line or f"loading {subject} exited with {reply.status}")
