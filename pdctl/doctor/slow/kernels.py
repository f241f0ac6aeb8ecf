"""Causes that the forecast already counts. Their cost is the forecast over one without them."""

import re
from dataclasses import replace

from pdctl.doctor.slow.cost import Cost, Unseen, Verdict
from pdctl.doctor.slow.window import Engine, Window
from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.host.machine import Host
from pdctl.host.sysfs import to_int
from pdctl.plan.forecast.estimate import estimate_speeds
from pdctl.plan.forecast.formats import plain_dtype
from pdctl.plan.forecast.speed import weight_format
from pdctl.plan.platforms.cpu import instruction_set
from pdctl.units import format_size

_AVX512 = frozenset({"avx512f"})
_VNNI = _AVX512 | {"avx512_vnni"}
_BFLOAT16 = _VNNI | {"avx512_bf16"}
_AMX = _BFLOAT16 | {"amx_tile"}
# By vendor, family and models, as CPUID numbers them.
_GENERATIONS = (
    ("GenuineIntel", "6", (85,), "Skylake or Cascade Lake", _AVX512),
    ("GenuineIntel", "6", (106, 108), "Ice Lake", _VNNI),
    ("GenuineIntel", "6", (143,), "Sapphire Rapids", _AMX),
    ("GenuineIntel", "6", (207,), "Emerald Rapids", _AMX),
    ("GenuineIntel", "6", (173, 174), "Granite Rapids", _AMX),
    ("AuthenticAMD", "25", (*range(0x10, 0x20), *range(0x60, 0x80), *range(0xA0, 0xB0)), "Zen 4", _BFLOAT16),
    ("AuthenticAMD", "26", range(0x100), "Zen 5", _BFLOAT16),
)
# The names of QEMU's CPU models, which any later CPU may stand behind.
_MADE_UP_MODEL = re.compile(r"QEMU|KVM|^Intel (Core|Xeon) Processor \(|^AMD EPYC(-\w+)? Processor")


def slow_format(window: Window, engine: Engine) -> Verdict:
    inputs, own = window.inputs, engine.speed
    if not inputs.on_cpu:
        return None
    dtype, quantized = plain_dtype(inputs), weight_format(inputs)
    plain = replace(own, dtype=dtype, weights=dtype)
    size = format_size(inputs.model.parameters * DTYPE_BYTES[dtype])
    fix = f"Set `dtype: {dtype}` under engine.args, and run `pdctl reload`."
    if quantized:
        fix = f"Serve unquantized weights in {dtype}, or a format that `pdctl plan` advises."
    tokens = window.lengths.prompt
    return Cost(
        engine.request_seconds(window.lengths) / engine.request_seconds(window.lengths, plain),
        f"on this CPU ({instruction_set(window.host) or window.host.arch}), {engine.name} should read "
        f"{own.prompt_rate(tokens):,.0f} prompt tokens a second in {quantized or own.dtype}, "
        f"and {plain.prompt_rate(tokens):,.0f} in {dtype}",
        f"{fix} Each engine then needs {size} for its weights.",
    )


def hidden_instructions(window: Window, engine: Engine) -> Verdict:
    host, info = window.host, window.cpu_info
    if not window.inputs.on_cpu:
        return None
    is_guest = "hypervisor" in host.flags
    for vendor, family, models, name, flags in _GENERATIONS:
        is_it = (info.get("vendor_id"), info.get("cpu family")) == (vendor, family)
        if is_it and to_int(info.get("model", "")) in models and (missing := flags - host.flags):
            full = replace(host, flags=host.flags | flags)
            return Cost(
                _best_seconds(window, engine, host) / _best_seconds(window, engine, full),
                f"the CPU is a {name}, but /proc/cpuinfo lacks {', '.join(sorted(missing))}",
                "Pass the host's CPU through (QEMU's `-cpu host`, libvirt's `host-passthrough`, no EVC or "
                "compatibility mode), or choose an instance type that shows these. AMX needs Linux 5.16."
                if is_guest
                else "Enable them in the BIOS, and remove any `clearcpuid` from the kernel's command line. "
                "AMX needs Linux 5.16.",
            )
    if is_guest and "amx_tile" not in host.flags and _MADE_UP_MODEL.search(host.cpu_model):
        return Unseen(
            f"the hypervisor shows a model of its own, {host.cpu_model}; `-cpu host` shows the real one"
        )
    return None


def _best_seconds(window: Window, engine: Engine, host: Host) -> float:
    """Estimated from that instruction set, in its better dtype."""
    own, speeds = engine.speed, estimate_speeds(host)
    is_quantized = own.weights != own.dtype and speeds.has(own.weights)
    return min(
        engine.request_seconds(
            window.lengths,
            replace(own, speeds=speeds, dtype=dtype, weights=own.weights if is_quantized else dtype),
        )
        for dtype in ("float32", "bfloat16")
    )
