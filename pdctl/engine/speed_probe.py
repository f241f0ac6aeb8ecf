"""Timing an engine's kernels, once for each machine and set of installed packages."""

import fcntl
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from pdctl.engine.answer_cache import digest, packages_key, store
from pdctl.engine.environment import Engine
from pdctl.engine.probe import run_probe
from pdctl.engine.speeds import ROWS, Speeds
from pdctl.paths import cache_dir

_FORMAT = 1
_RETRY_SECONDS = 24 * 3600  # after a probe that gave nothing, which should not slow every command
_BUSY = "other work was running on the planned cores"
_BUSY_PERCENT = 15  # as in the probe
_MOST_EXTRAPOLATION = 1.5  # a plan with more cores than that many times the timed ones is timed anew
_ESSENTIAL = ("read", "call", f"linear float32 {ROWS[-1]}", f"linear bfloat16 {ROWS[-1]}")


def with_speeds(
    engine: Engine,
    machine: object,
    cpus: Sequence[int],
    preload: str,
    *,
    obstacle: str | None = None,
    again: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> Engine:
    """With its speeds on `cpus`, or with the reason why there are none. `machine` tells machines apart.

    An `obstacle` is a reason to time nothing now. Earlier speeds stay until new ones have been taken well.
    """
    path = cache_dir() / "speeds" / f"{digest((engine.python, machine, preload))}.json"
    key = packages_key(engine, "speeds")
    # Two probes at once would each find the machine busy. The second takes the first one's answer.
    with _locked(path.with_name("lock")):
        record = _read(path, key)
        is_wanted = record.get("cores", 0) * _MOST_EXTRAPOLATION < len(cpus)
        is_due = time.time() - record.get("failed_at", 0) > _RETRY_SECONDS
        if is_wanted and is_due and not (obstacle or again) and _is_busy(cpus):
            obstacle = _BUSY
        if not obstacle and (again or (is_wanted and is_due)):
            report("Timing vLLM's kernels, once for this machine and environment")
            record |= _measure(engine, cpus, preload)
            store(path, {**record, "version": _FORMAT, "key": key})
    problem = obstacle or record.get("error")
    if again and problem:
        report(f"Nothing was measured, since {problem}")
    if "costs" not in record:
        return replace(engine, why_no_speeds=obstacle or f"{problem}; `pdctl plan --measure` tries again")
    costs = {name: (alone, together) for name, (alone, together) in record["costs"].items()}
    return replace(engine, speeds=Speeds(record["cores"], costs))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # a read-only home only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def _read(path: Path, key: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record: dict[str, Any] = json.loads(path.read_text())
        if (record["version"], record["key"]) == (_FORMAT, key):
            return record
    return {}


def _is_busy(cpus: Sequence[int]) -> bool:
    """The probe would notice too, but only after the long import of vLLM."""
    loads: list[float] = psutil.cpu_percent(0.3, percpu=True)
    return sum(load for cpu, load in enumerate(loads) if cpu in cpus) > _BUSY_PERCENT * len(cpus)


def _measure(engine: Engine, cpus: Sequence[int], preload: str) -> dict[str, Any]:
    listed = ",".join(map(str, cpus))
    reply = run_probe(
        engine.python,
        "speeds",
        listed,
        ",".join(map(str, ROWS)),
        timeout=180,
        library_dirs=engine.library_dirs,
        env=_environment(listed, len(cpus), preload),
    )
    if "is_busy" in reply.answers:
        error = _BUSY
    elif not all(name in reply.answers for name in _ESSENTIAL):
        error = f"the engine's kernels could not be timed ({reply.last_line[:200] or 'no answer'})"
    else:
        return {"cores": len(cpus), "costs": reply.answers, "error": None, "failed_at": 0}
    return {"error": error, "failed_at": time.time()}


def _environment(listed: str, threads: int, preload: str) -> Mapping[str, str]:
    """A thread on each CPU, as vLLM binds a worker's."""
    if "libiomp" in preload or "libomp" in preload:
        binding = {
            "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{listed}]",
            "KMP_BLOCKTIME": "infinite",
        }
    else:
        binding = {"GOMP_CPU_AFFINITY": listed}
    return {
        **binding,
        "LD_PRELOAD": preload,
        "OMP_NUM_THREADS": str(threads),
        "OMP_WAIT_POLICY": "active",
        "TORCH_COMPILE_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
