"""A CPU's speeds from its instruction set, for where they can't be measured."""

import math
from collections import Counter
from collections.abc import Collection

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.engine.speeds import ROWS, Speeds
from pdctl.host.machine import Host

FORMAT_BYTES = {**DTYPE_BYTES, "int8": 1, "fp8": 1, "int4": 0.5}
# Billions of operations a second that one core achieves. Each flag that the CPU has overrides those above it.
# A format that is left out has no kernel.
_RATES: dict[str, dict[str, float]] = {
    "": {"float32": 35, "bfloat16": 6, "float16": 6, "int8": 30, "fp8": 3},
    "avx_vnni": {"float32": 70, "int8": 200},
    "avx512f": {"float32": 80, "bfloat16": 40, "int8": 120, "int4": 50},
    "avx512_vnni": {"int8": 250},
    "avx512_bf16": {"bfloat16": 150},
    "avx512_fp16": {"float16": 70},
    # These give the rates of Intel's MLPerf v6.1 entry for Llama-3.1-8B in int8, on the Xeon 6980P.
    "amx_tile": {"bfloat16": 450, "int8": 750, "int4": 550, "fp8": 350},
    "amx_fp16": {"float16": 450},
    "asimdhp": {"float16": 60},
    "asimddp": {"int8": 120, "int4": 100},
    "bf16": {"float32": 60, "bfloat16": 160},
    "i8mm": {"int8": 300, "int4": 250},
}
_CORE_BANDWIDTH = 10e9  # bytes a second
# A node's, for each of its cores: larger nodes have more memory channels.
_SHARED_BANDWIDTH, _AMX_SHARED_BANDWIDTH = 3e9, 4.3e9
_SMALL_NODE_BANDWIDTH = 30e9
_ATTENTION_EFFICIENCY = 0.5  # beside a linear layer
_CALL_SECONDS = 8e-6


def estimate_speeds(host: Host) -> Speeds:
    cores = max(Counter(core.node for core in host.cores).values())
    each = _AMX_SHARED_BANDWIDTH if "amx_tile" in host.flags else _SHARED_BANDWIDTH
    node_bandwidth = min(cores * _CORE_BANDWIDTH, max(cores * each, _SMALL_NODE_BANDWIDTH))
    read = (1 / _CORE_BANDWIDTH, 1 / node_bandwidth)
    costs = {"read": read, "call": (_CALL_SECONDS, _CALL_SECONDS)}
    rates = _rates(host.flags)
    for name, rate in rates.items():
        product = 2e-9 / rate  # a multiplication and an addition
        for rows in ROWS:
            # Reading and arithmetic overlap, but not fully.
            costs[f"linear {name} {rows}"] = (
                math.hypot(FORMAT_BYTES[name] * read[0], rows * product),
                math.hypot(FORMAT_BYTES[name] * read[1], rows * product / cores),
            )
    for dtype in DTYPE_BYTES:
        # Two products, with keys and with values. Without a native kernel, vLLM widens to float32.
        element = 4e-9 / max(rates[dtype], rates["float32"]) / _ATTENTION_EFFICIENCY
        costs[f"prompt attention {dtype}"] = costs[f"decode attention {dtype}"] = (element, element / cores)
    return Speeds(cores, costs)


def _rates(flags: Collection[str]) -> dict[str, float]:
    return {name: rate for flag, row in _RATES.items() if flag in ("", *flags) for name, rate in row.items()}
