"""Triton, and the compilers that it and torch.compile call."""

from collections.abc import Iterator
from pathlib import Path

from pdctl.doctor.facts import Facts
from pdctl.doctor.hits import Hit, seen
from pdctl.doctor.targets import TRITONS, is_final
from pdctl.doctor.wording import Fragment
from pdctl.engine.triton_cpu import has_broken_fallback, toolchain_problem
from pdctl.engine.versions import Feature, supports


def triton_flavour(facts: Facts) -> Iterator[Hit]:
    present = [name for name in TRITONS if name in facts.packages]
    if "+" in facts.packages.get("triton", "+") or facts.platform not in ("xpu", "ascend", "cpu"):
        return  # `triton==N+xpu` is a legitimate shim
    # Recent releases of triton-ascend require PyPI's triton, and lay their files over it.
    if facts.platform == "ascend" and "triton-ascend" in present:
        return
    if facts.platform == "cpu" and "triton-cpu" not in present:
        return
    flavour = next((name for name in present if name != "triton"), f"triton-{facts.platform}")
    pin = f"=={facts.packages[flavour]}" if flavour in present else ""
    evidence = ", ".join(f"{name} {facts.packages[name]}" for name in present)
    values = {"flavour": flavour + pin, "tritons": Fragment(" ".join(present))}
    yield seen("triton-wrong-flavour", evidence, values, certain=False)


def triton_on_cpu(facts: Facts) -> Iterator[Hit]:
    found = facts.installation
    if not found or facts.platform != "cpu":
        return
    if "triton-cpu" not in facts.packages and "+cpu" not in facts.packages.get("triton", ""):
        evidence = "no Triton with a CPU backend is installed"
        certain = "triton" not in facts.packages  # a build from source may carry no sign of its backend
        is_x86_build = facts.machine.arch == "x86_64" and facts.build_of("vllm") == "cpu"
        is_needed = is_x86_build and is_final(facts.vllm) and supports(facts.vllm, Feature.NEEDS_TRITON_CPU)
        yield seen("triton-cpu-missing" if is_needed else "triton-not-needed", evidence, certain=certain)
        # The version does not settle it: the community build is mended, and others may be.
        may_be_broken = found.vllm_files and supports(facts.vllm, Feature.BROKEN_CPU_FALLBACK)
        if may_be_broken and has_broken_fallback(found.python):
            yield seen("cpu-fallback-broken", evidence, certain=certain)
    elif found.vllm_files and (problem := toolchain_problem(found.python, facts.env)):
        # Kernels that were built earlier, or elsewhere, need no compiler.
        home = facts.env.get("TRITON_HOME") or facts.env.get("HOME", "")
        cache = Path(facts.env.get("TRITON_CACHE_DIR") or Path(home, ".triton/cache"))
        is_built = any(cache.glob("*/__triton_cpu_launcher*"))
        yield seen("triton-cpu-cannot-compile", problem, certain=not is_built)


def compiler(facts: Facts) -> Iterator[Hit]:
    if facts.machine.has_compiler is not False:
        return
    if facts.platform != "cpu":
        yield seen("no-c-compiler", "neither $CC, gcc nor clang is on PATH", certain=False)
    elif facts.env.get("TORCH_COMPILE_DISABLE") != "1":
        yield seen("no-cpp-compiler", "neither $CXX, g++ nor clang++ is on PATH", certain=False)


CHECKS = (triton_flavour, triton_on_cpu, compiler)
