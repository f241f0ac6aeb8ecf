"""What a CPU engine needs with triton-cpu, and without it. Either fault first shows in a request."""

from collections.abc import Mapping
from pathlib import Path

from pdctl.engine.probe import run_probe


def toolchain_problem(python: str, env: Mapping[str, str] = {}) -> str | None:
    """Why C++ that includes this Python's headers does not compile. None if it does, or if unknown."""
    return run_probe(python, "compile_launcher", timeout=20, env=env).answers.get("problem") or None


def has_broken_fallback(python: str) -> bool:
    """Whether 0.32.0's replacement for a Triton kernel still has a parameter that the kernel has lost."""
    vllm = run_probe(python, "installed", timeout=20).answers.get("vllm")
    file = Path(vllm).parent / "utils/cpu_triton_utils.py" if vllm else None
    return bool(file and file.is_file() and b"BLOCKS_PER_KV_BLOCK" in file.read_bytes())
