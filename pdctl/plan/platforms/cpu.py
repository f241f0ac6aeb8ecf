"""x86 and Arm CPUs. All of their tuning defaults are here."""

from collections.abc import Mapping, Sequence

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.engine.versions import Feature, supports
from pdctl.host.machine import Host
from pdctl.plan.platforms.base import Default, Platform
from pdctl.topology.schema import Role

CPU_BLOCK_SIZE = 128
GPU_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
OPENMP_LIBRARIES = ("libgomp", "libiomp", "libomp")
SHARED_CORE_WAIT = Default(
    "OMP_WAIT_POLICY", "passive", "a spinning thread would hold up the core's other user"
)


class CpuPlatform(Platform):
    name = "cpu"
    prefill_tokens = 4096
    worker_modules = ("vllm.v1.worker.cpu_worker",)
    eager_env = (
        Default(
            "TORCH_COMPILE_DISABLE", "1", "else the sampler compiles in mid-request, or dies without g++"
        ),
    )
    prefill_env = (
        Default(
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
            "128",
            "else oneDNN keeps 1,024 kernels for prompt lengths that seldom return, in up to 0.5 GiB",
        ),
    )
    # glibc does so only for megabytes, but scattered KV comes one layer of one block at a time.
    copy_env = (
        Default(
            "GLIBC_TUNABLES",
            "glibc.cpu.x86_non_temporal_threshold=65536",
            "decode copies KV past the CPU's cache, which measured 1.6 times as fast",
        ),
    )

    def block_size(self, model: Model) -> int | None:
        # Latent attention's kernels each dictate their own.
        return None if model.latent_size else CPU_BLOCK_SIZE

    def args(self, role: Role) -> list[Default]:
        reason = "`false` measured 16% shorter token gaps, but needs g++, and the first start takes minutes"
        return [Default("enforce-eager", True, reason)]

    def env(self, engine: Engine, inherited: Mapping[str, str]) -> list[Default]:
        defaults = []
        if supports(engine.version, Feature.MODEL_RUNNER_CHOICE):
            defaults.append(Default("VLLM_USE_V2_MODEL_RUNNER", "0", "pdctl is tested with the V1 runner"))
        loaded = inherited.get("LD_PRELOAD", "")
        preloads = []
        if engine.tcmalloc and "tcmalloc" not in loaded:
            preloads.append(engine.tcmalloc)
        # vLLM refuses two OpenMP libraries.
        if engine.libiomp and not any(library in loaded for library in OPENMP_LIBRARIES):
            preloads.append(engine.libiomp)
        # The loader splits LD_PRELOAD at spaces and colons, and has no way to escape them.
        if preloads := [path for path in preloads if not {" ", ":"} & set(path)]:
            defaults.append(Default("LD_PRELOAD", ":".join(preloads), "as vLLM advises on CPUs"))
        return defaults

    def device_env(self, devices: Sequence[int]) -> dict[str, str]:
        return dict.fromkeys(GPU_MASKS, "")


def dtypes_for(host: Host, model: Model) -> list[tuple[str, str]]:
    """The dtypes to try, the best first, each with its reason."""
    if model.state and model.state.kind == "gated delta net":
        return [("bfloat16", "vLLM's CPU code for gated delta nets takes no other")]
    for flag in ("amx_bf16", "avx512_bf16", "bf16"):
        if flag in host.flags:
            return [("bfloat16", f"native on this CPU, which has {flag}")]
    # Arm computes in float16 natively, but vLLM refuses it for models that overflow it.
    overflows = model.architecture.startswith(("Gemma", "Glm4", "GptOss"))
    narrow = "float16" if host.arch == "aarch64" and not overflows else "bfloat16"
    if model.weight_format == "static int8" and instruction_set(host) == "AVX2":
        return [("float32", "with AVX2, int8 with static scales has a usable kernel only for float32")]
    if model.quantized_bytes:
        return [(narrow, "quantized weights need 16-bit activations")]
    return [
        ("float32", "this CPU has no native bfloat16, and float32 fits"),
        (narrow, "this CPU has no native bfloat16, but float32 does not fit"),
    ]


def instruction_set(host: Host) -> str | None:
    """The widest vector instructions that vLLM has kernels for."""
    names = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2", "sve": "SVE", "asimd": "NEON"}
    return next((name for flag, name in names.items() if flag in host.flags), None)
