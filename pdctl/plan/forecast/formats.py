"""Which dtype and which format of weights are fast on these CPUs, and which can't run at all."""

from dataclasses import replace

from pdctl.engine.versions import Feature, supports
from pdctl.plan.forecast.estimate import FORMAT_BYTES
from pdctl.plan.forecast.speed import EngineSpeed, engine_speed, speeds_of, weight_format
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.platforms.cpu import dtypes_for
from pdctl.units import format_size

CLEAR_GAIN = 1.25  # less may be noise, and changes nothing
_SCHEMES = {"int8": "W8A8", "int4": "W4A16", "W4A8": "W4A8"}  # those worth making, by llm-compressor's names
# A request on a server with some load. It is the same for every workload, which so never changes the dtype.
_PROMPT, _ANSWER, _BATCH = 512, 128, 8


def rank_dtypes(inputs: Inputs) -> list[tuple[str, str]]:
    """The dtypes to try, the best first, each with its reason. A clear measurement decides."""
    assert inputs.host
    model, speeds = inputs.model, inputs.engine.speeds
    usual = dtypes_for(inputs.host, model)
    if not speeds or weight_format(inputs) or (model.state and model.state.kind == "gated delta net"):
        return usual
    # float16 overflows in some models that were not trained in it.
    allowed = {"float32", "bfloat16", model.dtype, *dict(usual)}
    seconds = {
        dtype: _request_seconds(engine_speed(inputs, dtype, speeds.cores))
        for dtype in sorted(allowed)
        if speeds.has(dtype)
    }
    first, reason = usual[0]
    best = min(seconds, key=seconds.__getitem__)
    if (gain := seconds.get(first, 0) / seconds[best]) < CLEAR_GAIN:
        return [(first, f"{reason}; no other dtype measured clearly faster"), *usual[1:]]
    rest = [(dtype, f"{best} is faster, but does not fit") for dtype, _ in usual if dtype != best]
    return [(best, f"it measured {gain:.1f} times as fast as {first} here"), *rest]


def plain_dtype(inputs: Inputs) -> str:
    """The best for this model, were its weights not quantized."""
    plain = replace(
        inputs,
        model=replace(inputs.model, quantized_bytes=None),
        user=replace(
            inputs.user,
            settings={role: each.without("quantization") for role, each in inputs.user.settings.items()},
        ),
    )
    return rank_dtypes(plain)[0][0]


def missing_kernel(inputs: Inputs, weights: str) -> str | None:
    """Why vLLM can't run this model with quantized weights of that format here, if it can't."""
    has_amx, is_arm = "amx_tile" in inputs.cpu_flags, inputs.arch == "aarch64"
    if weights == "static int8":
        if "avx512f" not in inputs.cpu_flags and not is_arm and inputs.user.dtype not in (None, "float32"):
            return "with AVX2, int8 with static scales has a usable kernel only for `dtype: float32`"
        weights = "int8"
    if weights == "fp8" and not supports(inputs.engine.version, Feature.CPU_FP8_SCALING):
        return f"vLLM {inputs.engine.version} can't load fp8 with a scale for each tensor on CPUs"
    if inputs.model.expert_share:
        runs = (
            (has_amx and weights in ("int8", "int4", "fp8", "channel fp8", "block fp8", "fp4"))
            or (is_arm and weights in ("int8", "W4A8"))
            or ("zentorch" in inputs.engine.packages and weights == "int8")
        )
        return None if runs else f"vLLM has no kernel for {weights} experts on this CPU"
    if weights == "block fp8":
        return None if has_amx else "vLLM's kernel for fp8 with block scales needs AMX"
    if speeds_of(inputs).has(weights):
        return None
    if weights == "int4" and inputs.arch == "x86_64":
        return "vLLM's kernel for 4-bit GPTQ and AWQ needs AVX-512"
    return f"pdctl knows of no kernel in vLLM for {weights} weights on this CPU"


def faster_format(inputs: Inputs, own: EngineSpeed) -> tuple[str | None, bool]:
    """Advice on any clearly faster format, and whether the checkpoint's own is a poor choice here."""
    weights = weight_format(inputs)
    fault = weights and missing_kernel(inputs, weights)
    dtype = plain_dtype(inputs) if weights else own.dtype
    unquantized = replace(own, dtype=dtype, weights=dtype)
    best = unquantized
    for name in _SCHEMES:  # fewer bits cost accuracy, so each must gain clearly on those before it
        other = replace(own, weights=name)
        if not missing_kernel(inputs, name) and _gain(best, other) >= CLEAR_GAIN:
            best = other
    size = format_size(inputs.model.parameters * FORMAT_BYTES[best.weights])
    if scheme := _SCHEMES.get(best.weights):
        choice = f"{scheme} weights (about {size})"
        how = f"use a published {scheme} checkpoint of this model, or make one with llm-compressor"
    else:
        choice = f"unquantized weights in {dtype} ({size})"
        how = "use the checkpoint that this one was made from"
        how = how if inputs.model.quantized_bytes else "remove `quantization`"
    if fault:
        return f"{inputs.model.name} is unlikely to run here: {fault}. For {choice}, {how}", True
    if _gain(own, best) < CLEAR_GAIN:
        return None, False
    prompts = best.prompt_rate(_PROMPT) / own.prompt_rate(_PROMPT)
    streams = own.step_seconds(1, _PROMPT) / best.step_seconds(1, _PROMPT)
    advice = f"{choice} would read prompts {prompts:.1f} times and stream {streams:.1f} times as fast: {how}"
    is_slow = _gain(own, unquantized) >= CLEAR_GAIN
    return f"{weights} weights are slow on this CPU; {advice}" if is_slow else advice, is_slow


def _gain(one: EngineSpeed, other: EngineSpeed) -> float:
    return _request_seconds(one) / _request_seconds(other)


def _request_seconds(speed: EngineSpeed) -> float:
    return speed.prompt_seconds(_PROMPT) + _ANSWER * speed.step_seconds(_BATCH, _PROMPT) / _BATCH
