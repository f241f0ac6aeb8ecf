"""The machine against what runs on it."""

from collections.abc import Iterator

from pdctl.doctor.facts import Facts
from pdctl.doctor.hits import Hit, seen
from pdctl.doctor.targets import release
from pdctl.doctor.wording import Fragment
from pdctl.units import GIB, MIB, format_size

_RING_BUFFER_BYTES = 160 * MIB  # vLLM's message queue between an engine and its workers
_CPU_WHEEL_GLIBC = (2, 34)


def cpu_platform(facts: Facts) -> Iterator[Hit]:
    if facts.platform != "cpu":
        return
    machine = facts.machine
    model, flags = machine.cpu_model or "the CPU", machine.cpu_flags
    if "fpu" in flags and "avx2" not in flags:
        yield seen("no-avx2", f"{model} has no avx2 flag")
    if flags and not flags & {"avx512_bf16", "amx_bf16", "bf16"}:
        yield seen("no-native-bfloat16", f"{model} has no bfloat16 flag")
    if (glibc := release(machine.glibc)) and glibc < _CPU_WHEEL_GLIBC:
        yield seen("glibc-too-old", f"glibc {machine.glibc}, and vLLM's CPU wheel needs 2.34", certain=False)
    if machine.sockets == 1 and "Xeon" in model and not facts.installation:
        yield seen("one-socket", f"{model}, Socket(s): 1")
    if machine.gpus:
        yield seen("gpus-unused", ", ".join(machine.gpus))
    preload = facts.env.get("LD_PRELOAD", "")
    if "libiomp" in preload and "libgomp" in preload:
        yield seen("two-openmp-runtimes", f"LD_PRELOAD={preload}", certain=False)


def binding(facts: Facts) -> Iterator[Hit]:
    nodes = facts.machine.numa_nodes or 1
    if nodes > 1 and facts.machine.has_numactl is False:
        yield seen("numactl-missing", f"{nodes} NUMA nodes, and no numactl on PATH", certain=False)
    if nodes > 1 and facts.machine.may_bind_memory is False:
        yield seen("numa-binding-forbidden", "set_mempolicy is not permitted", certain=False)
    lists = facts.env.get("VLLM_CPU_OMP_THREADS_BIND", "")
    ranks = facts.commands[0].flags.get("tensor-parallel-size", "") if len(facts.commands) == 1 else ""
    if lists[:1].isdigit() and ranks.isascii() and ranks.isdigit() and int(ranks) > lists.count("|") + 1:
        evidence = f"VLLM_CPU_OMP_THREADS_BIND={lists} with {ranks} ranks"
        yield seen("thread-lists-do-not-match-ranks", evidence, certain=False)


def memory(facts: Facts) -> Iterator[Hit]:
    free = facts.machine.shm_free_bytes
    if free is not None and free < _RING_BUFFER_BYTES:
        yield seen("shm-too-small", f"/dev/shm has {format_size(free)} free", certain=False)
    for node, (available, total) in facts.machine.node_memory.items():
        wanted = facts.intent.node_kv_bytes.get(node, 0)
        if facts.platform == "cpu" and total and available < wanted + min(2 * GIB, total // 10):
            sizes = f"{format_size(available)} of {format_size(total)} available"
            planned = f", and {format_size(wanted)} of KV cache is planned on it" if wanted else ""
            yield seen("node-memory-short", f"node {node} has {sizes}{planned}", certain=False)
    if found := facts.machine.leftover_engines:
        evidence = "\n".join(f"pid {pid}: {text}" for pid, text in found.items())
        yield seen("leftover-engines", evidence, {"pids": Fragment(" ".join(map(str, found)))})


CHECKS = (cpu_platform, binding, memory)
