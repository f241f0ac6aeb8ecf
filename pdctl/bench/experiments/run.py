"""One run of one workload."""

import math
import platform
from collections import Counter
from dataclasses import replace
from datetime import datetime
from functools import cache

from pdctl import __version__
from pdctl.bench.loadgen.generator import generate, try_out
from pdctl.bench.loadgen.request import BenchRequest, Recording
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.counters import counted_since, read_counters
from pdctl.bench.metrics.slo import queue_grew
from pdctl.bench.metrics.summary import summarize
from pdctl.bench.progress import QUIET, BenchProgress
from pdctl.bench.result import Run
from pdctl.bench.workloads.sizing import OfferedLoad, Options, Sizer
from pdctl.errors import PdctlError
from pdctl.host.detect import detect
from pdctl.units import format_cpu_list, format_size

WARM_UP_SHAPE = BenchRequest(input_len=256, output_len=8)  # at most


@cache
def describe_machine() -> str:
    try:
        host = detect()
    except (PdctlError, OSError):  # --url also works where there is no /sys
        return platform.platform()
    devices = Counter(device.name or device.kind for device in host.devices)
    parts = [
        host.cpu_model or host.arch,
        f"{len(host.cores)} cores on {len(host.sockets)} socket(s)",
        format_size(sum(node.memory_bytes for node in host.nodes)),
        *(f"{count} x {name}" for name, count in devices.items()),
    ]
    return ", ".join(parts)


def _environment(server: BenchServer) -> dict[str, str]:
    facts = {"pdctl": __version__, "Python": platform.python_version(), "system": platform.platform()}
    if not (status := server.deployment):
        return {"server": server.url, "client machine": describe_machine(), **facts}
    engines = [
        f"{i.name} on devices {format_cpu_list(i.devices)}"
        if i.devices
        else f"{i.name} on CPUs {format_cpu_list(i.cpus)}"
        for i in status.instances
    ]
    return {
        "deployment": status.name,
        "engines": "; ".join(engines),
        "connector": status.transfer.connector,
        "machine": describe_machine(),
        "vLLM": status.vllm_version,
        **facts,
    }


def warm_up(server: BenchServer, load: OfferedLoad, progress: BenchProgress = QUIET) -> None:
    """With random prompts of its own, so that it leaves nothing in the cache that the run could use."""
    count = server.engines if load.options.num_warmups is None else load.options.num_warmups
    if count:
        progress.start("Warming up")
        first = load.requests[0]
        request = BenchRequest(
            min(first.input_len, WARM_UP_SHAPE.input_len), min(first.output_len, WARM_UP_SHAPE.output_len)
        )
        try_out(server, [request] * count, load.options.sending)


def _ramp_warnings(load: OfferedLoad, recording: Recording) -> list[str]:
    """Turns come at the full rate only once the first conversations end, and while new ones still start."""
    if load.count == len(load.requests) or not (starting := load.requests[-1].at):
        return []
    lasted = sum(o.e2el + o.request.think_time for o in recording.outcomes) / len(load.requests)
    if lasted <= starting:
        return []
    return [
        f"conversations started for {starting:.0f} s but lasted about {lasted:.0f} s, so turns never came at"
        " the full rate: raise --duration or --num-prompts"
    ]


def measure(
    server: BenchServer,
    load: OfferedLoad,
    label: str | None = None,
    progress: BenchProgress = QUIET,
    time_limit: float | None = None,
) -> Run:
    """Sends `load` to a server that is warm."""
    options = load.options
    pace = f"{load.rate:.3g}/s" if math.isfinite(load.rate) else "once"
    date = datetime.now().strftime("%Y%m%d-%H%M%S")
    before = read_counters(server)
    progress.start(f"{label or 'Measuring'}: {load.count} requests at {pace}", load.count)
    recording = generate(server, load.requests, replace(options.sending, time_limit=time_limit), progress)
    counted = counted_since(before, server)

    warnings = [*load.workload.notes, *_ramp_warnings(load, recording)]
    if not counted:
        warnings.append("a process restarted during the run, so the server's own counts are left out")
    elif counted.answered > len(recording.outcomes) + recording.abandoned:
        warnings.append("others used the deployment during the run, and the breakdown includes them")
    is_steady = math.isfinite(load.rate) and not (load.workload.is_timed or options.sending.max_concurrency)
    if grew := is_steady and queue_grew(recording.outcomes):
        warnings.append("prompts came faster than they were answered, so this rate can't be sustained")
    backend = "openai-chat" if server.is_chat else "openai"
    return summarize(
        recording,
        options.targets,
        warnings,
        options.percentiles,
        queue_grew=grew,
        date=date,
        label=label,
        backend=backend,
        endpoint_type=backend,
        model_id=server.model,
        tokenizer_id=None,
        workload=load.workload.name,
        num_prompts=load.count,
        request_rate=load.rate if math.isfinite(load.rate) else "inf",
        burstiness=options.burstiness if math.isfinite(options.burstiness) else "inf",
        max_concurrency=options.sending.max_concurrency,
        seed=options.seed,
        breakdown=counted and counted.breakdown,
        prompt_tokens=counted and counted.prompt_tokens,
        environment=_environment(server),
    )


def bench(
    server: BenchServer, options: Options, label: str | None = None, progress: BenchProgress = QUIET
) -> Run:
    """Sizes, warms up and measures one workload."""
    load = Sizer(server, options, progress).load()
    last = "conversation starts" if load.count > len(load.requests) else "request leaves"
    progress.note(f"Workload {load.workload.name}; the last {last} after {load.requests[-1].at:,.0f} s")
    warm_up(server, load, progress)
    return measure(server, load, label, progress)
