"""Speeds that were not measured: a CPU's from its instruction set, and a GPU's from its data sheet."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.engine.speeds import ROWS, Speeds
from pdctl.host.machine import Host

FORMAT_BYTES = {**DTYPE_BYTES, "int8": 1, "fp8": 1, "channel fp8": 1, "int4": 0.5, "W4A8": 0.5}
# Billions of operations a second that one core achieves. Each flag that the CPU has overrides those above it.
# A format that is left out has no kernel.
_RATES: dict[str, dict[str, float]] = {
    "": {"float32": 55, "bfloat16": 8, "float16": 8, "int8": 30, "fp8": 3, "channel fp8": 3},
    "avx_vnni": {"float32": 70, "int8": 200},
    "avx512f": {"float32": 80, "bfloat16": 40, "int8": 120, "int4": 50},
    "avx512_vnni": {"int8": 250},
    "avx512_bf16": {"bfloat16": 150},
    "avx512_fp16": {"float16": 70},
    # These give the rates of Intel's MLPerf v6.1 entry for Llama-3.1-8B in int8, on the Xeon 6980P.
    "amx_tile": {"bfloat16": 500, "int8": 850, "int4": 550, "fp8": 350},
    "amx_fp16": {"float16": 500},
    "asimdhp": {"float16": 60},
    "asimddp": {"int8": 120, "W4A8": 100},
    "bf16": {"float32": 60, "bfloat16": 160},
    "i8mm": {"int8": 300, "W4A8": 250},
}
_CORE_BANDWIDTH = 10e9  # bytes a second
# A node's, for each of its cores: larger nodes have more memory channels.
_SHARED_BANDWIDTH, _AMX_SHARED_BANDWIDTH = 3e9, 4.8e9
_SMALL_NODE_BANDWIDTH = 30e9
_ATTENTION_EFFICIENCY = 0.5  # beside a linear layer
_CALL_SECONDS = 12e-6
# Dense 16-bit TFLOPS and GB/s of memory. The first name that matches counts.
_CARDS = {
    "B200": (2250, 8000),
    "H200": (989, 4800),
    "H100 NVL": (835, 3900),
    "H100 PCIe": (756, 2000),
    "H100": (989, 3350),
    "A100.*80GB": (312, 1935),
    "A100": (312, 1555),
    "L40S": (362, 864),
    "L4": (121, 300),
    "A10G": (70, 600),
    "A10": (125, 600),
    "T4": (65, 320),
    "MI300X": (1307, 5300),
}
_CARD_ARITHMETIC, _CARD_BANDWIDTH = 0.55, 0.7  # the shares of those that kernels usually reach
_GRAPH_CALL_SECONDS = 5e-7  # captured graphs leave little Python in a step


def estimate_speeds(host: Host, cores: int | None = None) -> Speeds:
    """By default, for all the cores of its largest node."""
    node_cores = max(Counter(core.node for core in host.cores).values())
    cores = cores or node_cores
    each = _AMX_SHARED_BANDWIDTH if "amx_tile" in host.flags else _SHARED_BANDWIDTH
    bandwidth = min(cores * _CORE_BANDWIDTH, max(node_cores * each, _SMALL_NODE_BANDWIDTH))
    return _roofline(cores, _rates(host.flags), (1 / _CORE_BANDWIDTH, 1 / bandwidth), _CALL_SECONDS)


def card_of(host: Host, kind: str) -> str | None:
    """The name of its first device of that kind, if the table has figures for it."""
    name = next((device.name for device in host.devices if device.kind == kind), "")
    return name if _figures(name) else None


def card_speeds(name: str | None) -> Speeds:
    """A device counts as a node with one core. An unknown one gets an A100's, which only show proportions."""
    teraflops, gigabytes = _figures(name or "") or _CARDS["A100"]
    rates = dict.fromkeys(FORMAT_BYTES, 1000 * teraflops * _CARD_ARITHMETIC)
    read = 1e-9 / gigabytes / _CARD_BANDWIDTH
    return _roofline(1, rates, (read, read), _GRAPH_CALL_SECONDS)


def _figures(name: str) -> tuple[int, int] | None:
    return next((row for card, row in _CARDS.items() if re.search(rf"\b{card}\b", name)), None)


def _roofline(cores: int, rates: Mapping[str, float], read: tuple[float, float], call: float) -> Speeds:
    costs = {"read": read, "call": (call, call)}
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
