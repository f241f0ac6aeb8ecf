"""The slow probes. They load torch, each in a process of its own that may crash or hang."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from pdctl.doctor.facts import Facts
from pdctl.doctor.pasted.records import records
from pdctl.engine.environment import Engine
from pdctl.engine.native import probe_native_ops
from pdctl.engine.probe import Reply, run_probe

_IMPORT_PROBE = str(Path(__file__).with_name("import_probe"))
_TORCH_DEVICES = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu", "ascend": "npu"}


def probe_deeply(facts: Facts, engine: Engine, timeout: float = 120) -> Facts:
    """What fails is added as log lines, so that the rules for pasted text judge it."""
    assert facts.installation
    reply = run_probe(engine.python, _IMPORT_PROBE, timeout=timeout, library_dirs=engine.library_dirs)
    step = reply.answers.get("step", "torch")  # the last that it began
    texts = _import_failures(reply, step, facts)
    installation = facts.installation
    if reply.status is None:
        texts.append(_timed_out(step, timeout))
    elif "usable" in reply.answers or step != "torch":
        began = time.monotonic()
        ops = probe_native_ops(engine.python, engine.library_dirs, timeout=timeout)
        error = "" if ops.missing_ops else ops.error or ""
        if not ops.ok and time.monotonic() - began >= timeout:
            texts.append(_timed_out(ops.extension or "torch", timeout))
        else:
            installation = replace(
                installation, extension_loads=ops.ok, extension_error=error, missing_ops=ops.missing_ops
            )
            texts.append(error)
    lines = [line for text in texts for raw in text.splitlines() for line in records(raw)]
    return replace(facts, installation=installation, lines=(*facts.lines, *lines))


def _timed_out(module: str, timeout: float) -> str:
    load = f"the load average is {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs"
    return f"pdctl probe: import of {module} did not end in {timeout:g} s; {load}"


def _import_failures(reply: Reply, step: str, facts: Facts) -> list[str]:
    texts = []
    for name, traceback in reply.answers.get("failures", {}).items():
        if name != "nixl" or facts.intent.may_use_nixl:
            texts += [traceback, f"pdctl probe: import of {name} failed"]
    if reply.status is not None and not reply.answers.get("finished"):
        how = {-number: number.name for number in signal.Signals}.get(reply.status, reply.status)
        texts += [reply.last_line, f"pdctl probe: import of {step} crashed with {how}"]
    device = _TORCH_DEVICES.get(facts.platform or "")
    if device and device not in reply.answers.get("usable", [device]):
        texts += [reply.output, f"pdctl probe: torch sees no {facts.platform} device"]
    return texts
