"""The machine against what runs on it."""

from pdctl.doctor.checks.registry import Seen, check
from pdctl.doctor.facts import Facts
from pdctl.doctor.targets import release
from pdctl.doctor.wording import Fragment
from pdctl.units import GIB, MIB, format_size

_RING_BUFFER_BYTES = 160 * MIB  # vLLM's message queue between an engine and its workers
_CPU_WHEEL_GLIBC = (2, 34)


@check
def no_avx2(facts: Facts) -> Seen | None:
    machine = facts.machine
    if facts.platform != "cpu" or "fpu" not in machine.cpu_flags or "avx2" in machine.cpu_flags:
        return None
    return Seen(f"{machine.cpu_model or 'the CPU'} has no avx2 flag")


@check
def no_native_bfloat16(facts: Facts) -> Seen | None:
    flags = facts.machine.cpu_flags
    if facts.platform == "cpu" and flags and not flags & {"avx512_bf16", "amx_bf16", "bf16"}:
        return Seen(f"{facts.machine.cpu_model or 'the CPU'} has no bfloat16 flag")
    return None


@check
def glibc_too_old(facts: Facts) -> Seen | None:
    glibc = release(facts.machine.glibc)
    if facts.platform == "cpu" and glibc and glibc < _CPU_WHEEL_GLIBC:
        return Seen(f"glibc {facts.machine.glibc}, and vLLM's CPU wheel needs 2.34", certain=False)
    return None


@check
def one_socket(facts: Facts) -> Seen | None:
    machine = facts.machine
    if facts.platform == "cpu" and machine.sockets == 1 and "Xeon" in machine.cpu_model:
        return None if facts.installation else Seen(f"{machine.cpu_model}, Socket(s): 1")
    return None


@check
def numactl_missing(facts: Facts) -> Seen | None:
    machine = facts.machine
    if machine.has_numactl is False and (machine.numa_nodes or 1) > 1:
        return Seen(f"{machine.numa_nodes} NUMA nodes, and no numactl on PATH", certain=False)
    return None


@check
def numa_binding_forbidden(facts: Facts) -> Seen | None:
    if facts.machine.may_bind_memory is False and (facts.machine.numa_nodes or 1) > 1:
        return Seen("set_mempolicy is not permitted", certain=False)
    return None


@check
def thread_lists_do_not_match_ranks(facts: Facts) -> Seen | None:
    binding = facts.env.get("VLLM_CPU_OMP_THREADS_BIND", "")
    if len(facts.commands) != 1 or not binding[:1].isdigit():
        return None
    ranks = facts.commands[0].flags.get("tensor-parallel-size", "")
    if ranks.isascii() and ranks.isdigit() and int(ranks) > binding.count("|") + 1:
        return Seen(f"VLLM_CPU_OMP_THREADS_BIND={binding} with {ranks} ranks", certain=False)
    return None


@check
def two_openmp_runtimes(facts: Facts) -> Seen | None:
    preload = facts.env.get("LD_PRELOAD", "")
    if facts.platform == "cpu" and "libiomp" in preload and "libgomp" in preload:
        return Seen(f"LD_PRELOAD={preload}", certain=False)
    return None


@check
def shm_too_small(facts: Facts) -> Seen | None:
    free = facts.machine.shm_free_bytes
    if free is not None and free < _RING_BUFFER_BYTES:
        return Seen(f"/dev/shm has {format_size(free)} free", certain=False)
    return None


@check
def node_memory_short(facts: Facts) -> Seen | None:
    for node, (available, total) in facts.machine.node_memory.items():
        wanted = facts.intent.node_kv_bytes.get(node, 0)
        if facts.platform == "cpu" and total and available < wanted + min(2 * GIB, total // 10):
            sizes = f"{format_size(available)} of {format_size(total)} available"
            planned = f", and {format_size(wanted)} of KV cache is planned on it" if wanted else ""
            return Seen(f"node {node} has {sizes}{planned}", certain=False)
    return None


@check
def device_permission(facts: Facts) -> Seen | None:
    closed = facts.machine.closed_devices
    if not closed:
        return None
    evidence = "\n".join(f"{path} (group {group}) may not be opened" for path, group in closed[:3])
    return Seen(evidence, {"group": closed[0][1]}, certain=False)


@check
def device_node_missing(facts: Facts) -> Seen | None:
    absent = facts.machine.absent_devices
    return Seen(f"{', '.join(absent)} does not exist", certain=False) if absent else None


@check
def port_taken(facts: Facts) -> Seen | None:
    ports = facts.intent.taken_ports
    return Seen(f"something listens on port {ports[0]}", {"port": str(ports[0])}) if ports else None


@check
def leftover_engines(facts: Facts) -> Seen | None:
    found = facts.machine.leftover_engines
    if not found:
        return None
    evidence = "\n".join(f"pid {pid}: {text}" for pid, text in found.items())
    return Seen(evidence, {"pids": Fragment(" ".join(map(str, found)))})
