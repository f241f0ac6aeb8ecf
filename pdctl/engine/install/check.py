"""Prove that an environment works, and lend it a libnuma where the system has none."""

from pathlib import Path

from pdctl.engine.environment import Engine
from pdctl.engine.inspection import PRIVATE_LIBRARIES, inspect_engine
from pdctl.engine.install.request import Progress
from pdctl.engine.native import NativeOps, probe_native_ops
from pdctl.errors import PdctlError

_LIBNUMA = "libnuma.so.1"


def check_environment(folder: Path, progress: Progress) -> Engine:
    python = str(folder / "bin/python")
    engine = inspect_engine(python)
    ops = probe_native_ops(python, engine.library_dirs)
    if _LIBNUMA in (ops.error or "") and lend_libnuma(folder, engine):
        progress.step("This system has no libnuma: using the copy in NIXL's wheel")
        engine = inspect_engine(python)
        ops = probe_native_ops(python, engine.library_dirs)
    if not ops.ok:
        raise PdctlError(f"vLLM's native ops do not load: {ops.error}", _fix(ops))
    return engine


def lend_libnuma(folder: Path, engine: Engine) -> bool:
    """vLLM links libnuma and does not bundle it, but NIXL does. That needs neither root nor a network."""
    copies = [
        copy for site in engine.site_dirs for copy in sorted(Path(site).glob("nixl*.libs/libnuma*.so*"))
    ]
    if not copies:
        return False
    (folder / PRIVATE_LIBRARIES).mkdir(exist_ok=True)
    (folder / PRIVATE_LIBRARIES / _LIBNUMA).unlink(
        missing_ok=True
    )  # in a copy, it is a link to the original's
    (folder / PRIVATE_LIBRARIES / _LIBNUMA).write_bytes(copies[0].read_bytes())
    return True


def _fix(ops: NativeOps) -> str:
    error = ops.error or ""
    if ops.signal == "SIGILL":
        return (
            "This CPU lacks instructions that vLLM needs (AVX2 on x86). In a VM, pass the host's CPU through."
        )
    if _LIBNUMA in error:
        return "Install libnuma: `sudo apt install libnuma1`, or `sudo dnf install numactl-libs`."
    if "libcuda" in error:
        return "Install NVIDIA's driver, or give this container the GPUs."
    if "GLIBC" in error:
        return "This system's C or C++ library is too old for the wheel: use a newer system or a container."
    return "Try another --vllm-version, or install vLLM yourself and name its environment with --python."
