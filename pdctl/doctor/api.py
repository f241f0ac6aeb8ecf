"""Doctor's entry points for the rest of pdctl."""

import re

from pdctl.doctor.finding import Finding
from pdctl.engine.environment import Engine
from pdctl.host.machine import Host
from pdctl.plan.result import Plan
from pdctl.text import printable
from pdctl.topology.schema import Topology


def diagnose_log(text: str, engine: Engine | None = None) -> list[Finding]:
    """What went wrong in an engine's log, the root cause first."""
    match = re.search(r"\b\w{1,60}(?:Error|Exception): [^\n]{0,400}", printable(text))
    if not match:
        return []
    return [Finding("unknown-error", "error", "Doctor has no rule for this error", match[0], "", "")]


def preflight(topology: Topology, host: Host, engine: Engine, plan: Plan) -> list[Finding]:
    """The quick checks before a start."""
    torch = engine.packages.get("torch", "")
    if engine.build == "cuda" and torch.endswith("+cpu"):
        summary = "The CUDA build of vLLM stands beside a CPU-only torch"
        return [Finding("cuda-vllm-cpu-torch", "error", summary, f"torch {torch}", "", "pdctl install")]
    return []
