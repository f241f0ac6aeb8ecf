"""Say why an engine failed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pdctl.doctor.api import diagnose_log
from pdctl.engine.environment import Engine
from pdctl.errors import PdctlError
from pdctl.masking import mask_text


def oom_kills() -> int:
    """How often the out-of-memory killer has struck: in our cgroup if that counts, else on the host."""
    counters = [Path("/proc/vmstat")]
    with suppress(OSError):
        if group := re.search(r"^0::/(.*)$", Path("/proc/self/cgroup").read_text(), re.M):
            counters.insert(0, Path("/sys/fs/cgroup", group[1], "memory.events"))
    for path in counters:
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)$", path.read_text(), re.M):
                return int(count[1])
    return 0


def out_of_memory(what: str) -> PdctlError:
    return PdctlError(
        f"{what}: the kernel's out-of-memory killer ended it",
        "Lower kv_cache or max-model-len, use a 16-bit dtype, or raise the memory limit.",
    )


def diagnosed(error: PdctlError, log: Iterable[str], engine: Engine) -> PdctlError:
    """The error, with doctor's reading of the engine's last lines."""
    findings = [] if error.fix else diagnose_log("\n".join(log), engine)
    cause = next((finding for finding in findings if finding.severity == "error"), None)
    if cause is None:
        return error
    details = "".join(f"\n  {part}" for part in (cause.summary, cause.evidence, cause.cause) if part)
    return type(error)(mask_text(error.message + details), cause.fix)
