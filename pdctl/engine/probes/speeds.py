"""Times vLLM's CPU kernels and the memory, on one thread and on all. See engine/speeds.py for the units.

Arguments: the CPUs, and the batches to try, each as a list with commas. Idle threads must spin, so that the
process's CPU time shows whether it had those CPUs to itself.
"""

import json
import math
import os
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median_low
from types import SimpleNamespace
from typing import Any

WIDTH = 2048  # a timed layer's inputs, and its outputs for each thread
ROUNDS = 5
LEAST_CPU_SHARE = 0.85  # of the CPUs' time in a round; with less, something else ran on them
SLOW_SECONDS = 0.03  # work that takes longer is repeated less, and not tried with larger batches
DTYPES = ("float32", "bfloat16", "float16")
HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 16, 4, 128, 128
_PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_FP8 = {"num_bits": 8, "type": "float"}
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
# As llm-compressor writes them: the format, the weights and the activations.
QUANTIZED = {
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}, _PER_TOKEN),
    "int4": ("pack-quantized", _INT4, None),
    "W4A8": ("int-quantized", _INT4, _PER_TOKEN),
    "channel fp8": ("float-quantized", {**_FP8, "strategy": "channel"}, {**_PER_TOKEN, **_FP8}),
    # AMX's kernel takes only static scales.
    "fp8": ("float-quantized", {**_FP8, "strategy": "tensor"}, {**_FP8, "strategy": "tensor"}),
}
Work = tuple[Callable[[], object], float]  # what to time, and its units


def answer(facts: dict[str, Any]) -> None:
    print("\npdctl-answer", json.dumps(facts), flush=True)


def seconds_of(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def cache_bytes(cpus: list[int]) -> int:
    """Of all the caches that these CPUs use."""
    folders = (
        each for cpu in cpus for each in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("*/size")
    )
    sizes = {(each.parent.name, each.with_name("shared_cpu_list").read_text()): each for each in folders}
    return sum(int(each.read_text().strip("K\n")) * 1024 for each in sizes.values())


def linear_layer(torch: Any, weights: str, inputs: int, outputs: int) -> tuple[Any, Any]:
    """Built as a model's layers are, so that vLLM itself chooses the kernel. Also its inputs' dtype."""
    dtype, config = getattr(torch, weights if weights in DTYPES else "bfloat16"), None
    if weights in QUANTIZED:
        form, stored, activations = QUANTIZED[weights]
        group = {"targets": ["Linear"], "weights": stored, "input_activations": activations}
        methods = import_module("vllm.model_executor.layers.quantization")
        config = methods.get_quantization_config("compressed-tensors").from_config(
            {"format": form, "config_groups": {"all": group}}
        )
    torch.set_default_dtype(dtype)
    layer = import_module("vllm.model_executor.layers.linear").ReplicatedLinear(
        inputs, outputs, bias=False, quant_config=config, prefix="layer", disable_tp=True
    )
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    layer.quant_method.process_weights_after_loading(layer)
    return layer, dtype


def linear_work(torch: Any, weights: str, threads: int, batches: list[int]) -> dict[str, Work]:
    outputs = WIDTH * min(16, threads)
    layer, dtype = linear_layer(torch, weights, WIDTH, outputs)
    works: dict[str, Work] = {}
    tried, seconds, is_slow = 0, math.inf, False
    for rows in batches:
        if not is_slow:
            run, tried = partial(layer, torch.rand(rows, WIDTH, dtype=dtype)), rows
            seconds, before = min(seconds_of(run), seconds_of(run)), seconds
            is_slow = seconds > max(SLOW_SECONDS, 3 * before)  # and its time grows with the rows
        works[f"linear {weights} {rows}"] = run, WIDTH * outputs * tried / rows
    return works


def attention_work(torch: Any, name: str, requests: int, queries: int, context: int) -> Work:
    ops, dtype = import_module("vllm._custom_ops"), getattr(torch, name)
    isa = import_module("vllm.v1.attention.backends.cpu_attn")._get_attn_isa(dtype, BLOCK_SIZE, HEAD_SIZE)
    table = torch.arange(requests * context // BLOCK_SIZE, dtype=torch.int32).view(requests, -1)
    cache = torch.ones(table.numel(), KV_HEADS, 2 * BLOCK_SIZE, HEAD_SIZE, dtype=dtype)
    query = torch.ones(requests * queries, HEADS, HEAD_SIZE, dtype=dtype)
    starts = torch.arange(requests + 1, dtype=torch.int32) * queries
    lengths = torch.full((requests,), context, dtype=torch.int32)
    schedule = ops.cpu_attn_get_scheduler_metadata(
        requests, HEADS, KV_HEADS, HEAD_SIZE, lengths, dtype, starts, True, -1, isa, False
    )
    run = partial(
        ops.cpu_attention_with_kv_cache,
        query,
        *cache.chunk(2, dim=2),
        torch.empty_like(query),
        starts,
        lengths,
        scale=0.01,
        causal=True,
        alibi_slopes=None,
        sliding_window=-1,
        block_table=table,
        softcap=0,
        scheduler_metadata=schedule,
        s_aux=None,
    )
    run()  # the first call builds the kernel
    return run, requests * queries * (context - (queries - 1) / 2) * HEADS * HEAD_SIZE


def attention_works(torch: Any, name: str, threads: int) -> dict[str, Work]:
    return {
        f"prompt attention {name}": attention_work(torch, name, threads, 128, 512),
        f"decode attention {name}": attention_work(torch, name, threads, 1, 1024),
    }


def empty_call(torch: Any) -> Callable[[], object]:
    layer, dtype = linear_layer(torch, "float32", 16, 16)
    return partial(layer, torch.ones(1, 16, dtype=dtype))


def basic_work(torch: Any, memory: Any, threads: int) -> dict[str, Work]:
    call = empty_call(torch)
    part = memory if threads > 1 else memory[: 2**24]
    return {"read": (part.sum, 4 * part.numel()), "call": (lambda: [call() for _ in range(100)], 100)}


def time_works(torch: Any, makers: list[Callable[[int], dict[str, Work]]], memory: Any, cores: int) -> None:
    """In rounds, so that a passing disturbance spoils one sample of each kernel, and not all of one."""
    works, call = {}, empty_call(torch)
    for make in makers:
        try:
            for threads in dict.fromkeys((cores, 1)):
                torch.set_num_threads(threads)
                for name, work in make(threads).items():
                    works[name, threads] = work
        except Exception as error:  # this build has no such kernel
            print(repr(error))
    samples: dict[Callable[[], object], list[float]] = {run: [] for run, _ in works.values()}
    threads_of = {run: threads for (_, threads), (run, _) in works.items()}
    kept = spoilt = 0
    while works and kept < ROUNDS and spoilt < ROUNDS:
        started, used, taken = time.perf_counter(), time.process_time(), {}
        for run, times in samples.items():
            if len(times) < 2 or sum(times) < ROUNDS * SLOW_SECONDS:
                torch.set_num_threads(cores)
                memory.sum()  # pushes the weights out of the caches, as a model's other layers would
                torch.set_num_threads(threads_of[run])
                call()  # but the Python that they all share stays warm
                taken[run] = seconds_of(run)
        if taken and time.process_time() - used < LEAST_CPU_SHARE * cores * (time.perf_counter() - started):
            spoilt += 1
            continue
        kept += 1
        for run, seconds in taken.items():
            samples[run].append(seconds)
    if spoilt and kept < 2:
        answer({"is_busy": True})
        sys.exit()
    costs = {key: median_low(samples[run]) / units for key, (run, units) in works.items()}
    answer({name: (costs[name, 1], costs[name, cores]) for name, threads in costs if threads == 1})


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    del sys.path[0]
    cpus, batches = ([int(each) for each in word.split(",")] for word in sys.argv[1:])
    os.sched_setaffinity(0, cpus)
    torch, config = import_module("torch"), import_module("vllm.config")
    # Layers ask for their rank and their model's dtype, and here there is neither.
    import_module("vllm.distributed.parallel_state")._TP = SimpleNamespace(rank_in_group=0, world_size=1)  # type: ignore[attr-defined]
    settings = config.VllmConfig(compilation_config=config.CompilationConfig(mode=0, custom_ops=["all"]))
    settings.model_config = SimpleNamespace(dtype=torch.bfloat16)
    with config.set_current_vllm_config(settings), torch.inference_mode():
        memory = torch.ones(max(2 * cache_bytes(cpus), 2**27) // 4, dtype=torch.float32)
        linear = {name: partial(linear_work, torch, name, batches=batches) for name in (*DTYPES, *QUANTIZED)}
        plain = [partial(basic_work, torch, memory), *(linear[name] for name in DTYPES)]
        # A kernel that crashes costs only its own group's answers, and the later ones.
        for makers in (
            plain,
            [partial(attention_works, torch, name) for name in DTYPES],
            *([linear[name]] for name in QUANTIZED),
        ):
            time_works(torch, makers, memory, len(cpus))  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
