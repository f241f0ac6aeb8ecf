"""Loads vLLM's native extension as vLLM would, and runs one of its ops."""

import json
import platform
import resource
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

COMMON_OPS = ("rms_norm", "rotary_embedding", "silu_and_mul")


def answer(**facts: Any) -> None:
    print("\npdctl-answer", json.dumps(facts), flush=True)


def missing_ops(torch: Any) -> list[str]:
    return [op for op in COMMON_OPS if not hasattr(torch.ops._C, op)]


def cpu_extension(torch: Any, folder: Path) -> Path:
    """On x86, vLLM's CpuPlatform.import_kernels takes one of three builds."""
    name = "_C"
    if platform.machine() == "x86_64" and any(folder.glob("_C_AVX*.so")):
        if not torch.cpu._is_avx512_supported():
            name = "_C_AVX2"
        elif not torch.cpu._is_avx512_bf16_supported():
            name = "_C_AVX512"
    return next(folder.glob(f"{name}.*so"), folder / f"{name}.abi3.so")


def load_cpu(torch: Any, folder: Path) -> None:
    extension = cpu_extension(torch, folder)
    answer(extension=f"vllm.{extension.name.partition('.')[0]}")
    # Not through vLLM, which takes longer to import, and only logs a failure to load.
    torch.ops.load_library(str(extension))
    missing = missing_ops(torch)
    answer(missing_ops=missing)
    if not missing:
        # An instruction that this CPU lacks shows only when it runs.
        torch.ops._C.silu_and_mul(torch.empty(1, 64), torch.ones(1, 128))


def load_accelerator(torch: Any, folder: Path) -> None:
    if find_spec("vllm_ascend"):
        import_module("torch_npu")
        answer(extension="vllm_ascend.vllm_ascend_C")
        import_module("vllm_ascend.vllm_ascend_C")
        return
    extensions = [f"vllm.{name}" for name in ("_C_stable_libtorch", "_C") if any(folder.glob(f"{name}.*so"))]
    for extension in extensions or ["vllm_xpu_kernels._C" if find_spec("vllm_xpu_kernels") else "vllm._C"]:
        answer(extension=extension)
        import_module(extension)
        # A `_C` that is not needed may be left from a CPU build, and use instructions that this CPU lacks.
        if not missing_ops(torch):
            break
    answer(missing_ops=missing_ops(torch))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    del sys.path[0]
    try:
        vllm = find_spec("vllm")
        if not (vllm and vllm.origin):
            raise ImportError("No module named 'vllm'")
        folder = Path(vllm.origin).parent
        torch = import_module("torch")
        has_extension = any(folder.glob("_C*.so"))
        is_gpu_build = any(folder.glob("vllm_flash_attn/*.so")) or any(folder.glob("_rocm_C*.so"))
        if has_extension and not is_gpu_build and not find_spec("vllm_ascend"):
            load_cpu(torch, folder)
        else:
            load_accelerator(torch, folder)
    except Exception as error:
        cause = error.__cause__ or error  # torch wraps the loader's own message
        answer(error=f"{type(cause).__name__}: {cause}")
    else:
        answer(finished=True)


if __name__ == "__main__":
    main()
