"""Causes in the machine, which make an engine slower than its forecast."""

from pdctl.doctor.slow.cost import Cost, Unseen, Verdict
from pdctl.doctor.slow.window import Engine, Window
from pdctl.host.activity import busy_cpus
from pdctl.units import format_cpu_list, format_size

_MOST_LOST = 0.95  # of an engine's time; nearer to all of it, the estimate is only noise
_LEAST_OTHERS = 0.25  # CPUs; the kernel counts in ticks, and has some work of its own
_COUNTING_ERROR = 0.03  # of the deployment's time; its processes and the CPUs are not read at one moment
_FAULT_SECONDS = 0.0003  # to read pages from an SSD
_REMOTE_READ = 1.8  # times as long as from the engine's own node


def neighbours(window: Window, engine: Engine) -> Verdict:
    """Its threads also wait for each other's cores, so only as much counts as other programs have used."""
    if not window.after.cpus or not any(window.after.threads[pid] for pid in engine.pids):
        return Unseen("this kernel does not show how long threads wait for a CPU")
    cpus = {cpu for each in window.plan.instances for cpu in each.cpus} | set(window.plan.proxy.cpus)
    others, named = _others(window, engine, cpus)
    at_work = window.seconds_at_work(engine)  # a thread may sleep for much of it, while a device computes
    waits = [each.waited / max(at_work, each.ran + each.waited) for each in window.team(engine)]
    if others < _LEAST_OTHERS or not waits:
        return None
    who = ", ".join(named) or "they are brief, or hidden from this user or container"
    return Cost(
        _losing(min(others, max(waits))),
        f"other programs used {others:.1f} of the deployment's CPUs: {who}. "
        f"{engine.name}'s threads waited for a CPU up to {max(waits):.0%} of their time",
        f"Stop them, or keep them off CPUs {format_cpu_list(cpus)} with `taskset -acp CPUS PID`. "
        "Or give the roles other `cpus`: one shared core holds up all of an engine's threads.",
    )


def _others(window: Window, engine: Engine, cpus: set[int]) -> tuple[float, list[str]]:
    """How many of its CPUs other programs used, and the likeliest of those. `cpus` are the deployment's."""
    near: list[tuple[float, str]] = []
    far: list[tuple[float, str]] = []
    for pid, now in window.after.processes.items():
        places = {now.cpu, window.before.processes.get(pid, now).cpu}
        if pid not in window.own_pids and places & cpus:
            load = window.cpu_seconds(pid) / window.seconds
            (near if places & engine.reach else far).append((load, f"{now.name} (pid {pid}, {load:.0%})"))
    own = sum(map(window.cpu_seconds, window.own_pids)) / window.seconds
    unclaimed, error = window.cpu_time(cpus, "busy") / window.seconds - own, _COUNTING_ERROR * own
    # The kernel shows where a program's first thread ran. Any others may have run here.
    unplaced = unclaimed - error - sum(min(1.0, load) for load, _ in far)
    used = min(max(sum(load for load, _ in near), unplaced), unclaimed + error)
    named = [name for each in (near, far) for load, name in sorted(each, reverse=True) if load >= 0.1]
    return used, named[:3]


def throttling(window: Window, engine: Engine) -> Verdict:
    groups = [
        (now.seconds - then.seconds, path, now.quota)
        for pid in engine.pids
        for path, now in window.after.throttling[pid].items()
        if (then := window.before.throttling[pid].get(path))
    ]
    if not groups:
        return Unseen("no cpu.stat of the engines' cgroups can be read")
    held, path, quota = max(groups, key=lambda group: group[0])
    inside = (pid for pid, own in window.after.throttling.items() if path in own)
    if not (ran := sum(map(window.cpu_seconds, inside))):
        return None
    limit = f" allows {quota:g} CPUs, and" if quota else ""
    return Cost(
        _losing(held / (held + ran)),
        f"{path}{limit} held its CPUs back for {held:.1f} s in all, while the engines ran for {ran:.1f} s",
        "Remove the quota: docker's `--cpus`, systemd's `CPUQuota=` or a pod's CPU limit. "
        "To keep a limit, use a set of whole cores, as with `--cpuset-cpus`, and start the deployment again.",
    )


def steal(window: Window, engine: Engine) -> Verdict:
    if not window.after.cpus:
        return Unseen("/proc/stat can't be read")
    # A CPU that mostly sleeps counts each waking as stolen.
    if not (cpus := engine.reach & busy_cpus(window.before.cpus, window.after.cpus, 0.1 * window.seconds)):
        return None
    stolen, busy = (window.cpu_time(cpus, kind) for kind in ("stolen", "busy"))
    share = stolen / (stolen + busy)
    return Cost(
        _losing(share),
        f"the hypervisor kept {share:.0%} of the time that CPUs {format_cpu_list(cpus)} wanted",
        "Use a virtual machine with dedicated cores, not a shared or burstable one. "
        "On your own host, pin its virtual CPUs to cores that no other guest has.",
    )


def swapping(window: Window, engine: Engine) -> Verdict:
    """Swapped pages that are never read again cost nothing."""
    before, after = window.before.processes, window.after.processes
    faults = sum(
        after[n].major_faults - before[n].major_faults for n in engine.pids if n in before and n in after
    )
    swapped = sum(window.after.swapped_bytes[pid] for pid in engine.pids)
    return Cost(
        _losing(faults * _FAULT_SECONDS / window.seconds),
        f"{engine.name} waited {faults:,} times for pages from disk, and has {format_size(swapped)} in swap",
        "Free some memory, raise the cgroup's memory limit, or lower `kv_cache`. Then run `pdctl restart`.",
    )


def remote_memory(window: Window, engine: Engine) -> Verdict:
    """It slows streams, which are bound by reading. Prompts are bound by arithmetic."""
    if not (engine.streams and window.inputs.on_cpu):
        return None
    nodes = format_cpu_list(engine.instance.memory_nodes)
    streaming = 1 - engine.request_seconds(window.lengths._replace(answer=0)) / engine.request_seconds(
        window.lengths
    )
    return Cost(
        1 + streaming * engine.remote_share * (_REMOTE_READ - 1),
        f"{engine.remote_share:.0%} of {engine.name}'s memory lies off its NUMA nodes, {nodes}",
        f"Free memory on those nodes, and run `pdctl restart {engine.name}`. "
        "Binding memory needs numactl, and in a container `--cap-add SYS_NICE`.",
    )


def clock(window: Window, engine: Engine) -> Verdict:
    if not any(each.clocks for each in window.engines):
        return Unseen("no core was busy, or the kernel has no cpufreq driver, as in most virtual machines")
    if not engine.clocks:
        return None
    best = max(engine.clocks)
    fix = "Run `sudo cpupower frequency-set -g performance`."
    if 0 < best.limit < best.nominal:
        fix = f"Lift the limit of {best.limit:.0f} MHz with `sudo cpupower frequency-set -u`, or in the BIOS."
    elif best.governor == "performance":
        fix = "Check the cooling, and the power limit and profile in the BIOS."
    return Cost(
        best.nominal / best.current,
        f"{engine.name}'s cores reached {best.current:.0f} MHz of a nominal {best.nominal:.0f}, "
        f"under the {best.governor} governor",
        fix,
    )


def _losing(share: float) -> float:
    """The slowdown from losing that share of the time."""
    return 1 / (1 - min(share, _MOST_LOST))
