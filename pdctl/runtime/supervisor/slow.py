"""Watch the engines for a few seconds, for `pdctl doctor --slow`. Only the supervisor knows their plan."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pdctl.doctor.slow.window import Engine, Sample, Window, Work
from pdctl.errors import PdctlError
from pdctl.host import sysfs
from pdctl.host.activity import busy_cpus, read_activity, read_clocks, read_cpu_times
from pdctl.plan.outlook import lone_speed
from pdctl.plan.result import Plan
from pdctl.proxy.messages import ProxyReport
from pdctl.proxy.wire.timeouts import within
from pdctl.runtime.inputs import Inputs
from pdctl.runtime.instance.engine import EngineProcess
from pdctl.runtime.supervisor.traffic import Traffic
from pdctl.runtime.system.processes import marked
from pdctl.tasks import first, together

_ROOT = Path("/")
_WINDOW_SECONDS, _LONGEST_SECONDS = 4.0, 15.0
_SAMPLE_SECONDS = 0.5
_PROBE_SECONDS = 0.5  # each, by the forecast
_LONGEST_PROBE = 2048  # tokens
_CLOCKED_CPUS = 4  # of each engine


async def watch(
    plan: Plan,
    inputs: Inputs,
    processes: Sequence[EngineProcess],
    token: str,
    traffic: Traffic,
    count_traffic: Callable[[], None],
    proxy: Callable[[], ProxyReport],
) -> Window:
    """Their clients' requests if there are any, and else some of its own."""
    if not processes:
        raise PdctlError(f"no engine of {plan.name} is serving", "See `pdctl status`.")
    read = inputs.as_read_for(plan)

    def describe(process: EngineProcess) -> Engine:
        instance, memory = process.instance, process.memory
        return Engine(
            instance,
            lone_speed(read, plan, instance),
            streams=instance.role != "prefill" and not plan.is_pooling,
            pids=[each.pid for each in marked(token, instance.name)],
            remote_share=sum(memory.misplaced.values()) / max(1, sum(memory.by_node.values())),
        )

    async def look(*, probes: bool) -> Window:
        engines = await asyncio.to_thread(lambda: list(map(describe, processes)))
        pairs, pids = list(zip(engines, processes, strict=True)), [n for each in engines for n in each.pids]
        await _sample(pairs, proxy())
        before, began = await asyncio.to_thread(read_activity, _ROOT, pids), time.monotonic()
        await first(_probe(pairs, plan) if probes else _wait(engines), _keep_sampling(pairs, proxy))
        after, seconds = await asyncio.to_thread(read_activity, _ROOT, pids), time.monotonic() - began
        await _sample(pairs, proxy())
        own = frozenset({os.getpid(), *(each.pid for each in await asyncio.to_thread(marked, token))})
        info = await asyncio.to_thread(sysfs.read_fields, _ROOT / "proc/cpuinfo")
        return Window(plan, read, engines, seconds, before, after, own, info)

    try:
        window = await look(probes=False) if proxy().in_flight or plan.is_pooling else None
        # The last client may have left just as the window began.
        if not window or not (plan.is_pooling or proxy().in_flight or _has_worked(window)):
            # An idle engine is seldom read, so its last requests may be new.
            await together(each.read_metrics() for each in processes)
            count_traffic()
            with traffic.paused():
                window = await look(probes=True)
                count_traffic()
    except PdctlError as error:
        raise PdctlError(error.message, "It may be restarting. See `pdctl status`, and try again.") from error
    status = traffic.status(plan, inputs)
    lines = status.better_ratio.lines if status and status.better_ratio else ()
    return replace(window, recent_requests=traffic.requests, recent=traffic.lengths(), better_ratio=lines)


def _has_worked(window: Window) -> bool:
    return any(each.gained("gap_seconds") or each.gained("prefill_seconds") for each in window.engines)


async def _sample(pairs: Sequence[tuple[Engine, EngineProcess]], report: ProxyReport) -> None:
    """All engines get a sample, or none does."""
    sent = {each.name: each.in_flight - each.leases for each in report.engines}
    await together(process.read_metrics() for _, process in pairs)
    for engine, process in pairs:
        engine.samples.append(Sample(process.metrics, sent.get(engine.name, 0), report.queued))


async def _keep_sampling(
    pairs: Sequence[tuple[Engine, EngineProcess]], proxy: Callable[[], ProxyReport]
) -> None:
    engines = [engine for engine, _ in pairs]
    while True:
        await _sample_clocks(engines, _SAMPLE_SECONDS / 2)
        await asyncio.sleep(_SAMPLE_SECONDS / 2)
        # Answering takes an engine some time, and its own requests need no gauges.
        if proxy().in_flight or any(each.is_behind for each in engines):
            await _sample(pairs, proxy())


async def _sample_clocks(engines: Sequence[Engine], seconds: float) -> None:
    """Only of busy cores, since idle ones are slow by design."""
    before = await asyncio.to_thread(read_cpu_times, _ROOT)
    await asyncio.sleep(seconds)
    busy = busy_cpus(before, await asyncio.to_thread(read_cpu_times, _ROOT), 0.9 * seconds)
    for engine in engines:
        cpus = sorted(busy.intersection(engine.instance.cpus))[:_CLOCKED_CPUS]
        engine.clocks += await asyncio.to_thread(read_clocks, _ROOT, cpus)


async def _wait(engines: Sequence[Engine]) -> None:
    deadline = time.monotonic() + _LONGEST_SECONDS
    await asyncio.sleep(_WINDOW_SECONDS)
    while any(each.is_behind for each in engines) and time.monotonic() < deadline:
        await asyncio.sleep(_SAMPLE_SECONDS)


async def _probe(pairs: Sequence[tuple[Engine, EngineProcess]], plan: Plan) -> None:
    """In turn, as the forecast is for a lone request.

    They bypass the proxy, which counts usage, and their salt keeps them out of the disk cache.
    """
    began, longest = time.monotonic(), min(_LONGEST_PROBE, plan.max_model_len - 2)
    requests = []
    for engine, process in pairs:
        prompt = round(_PROBE_SECONDS * engine.speed.prompt_rate(256))
        answer = round(_PROBE_SECONDS / engine.speed.step_seconds(1, 1))
        requests += [(engine, process, min(max(16, prompt), longest), 1)] * engine.reads
        requests += [(engine, process, 1, min(max(4, answer), longest))] * engine.streams
    while time.monotonic() < began + _WINDOW_SECONDS:
        for engine, process, prompt, answer in requests:
            speed, sent_at = engine.speed, time.monotonic()
            tokens = random.choices(range(min(1000, speed.model.vocab_size or 100)), k=prompt)
            forecast = speed.prompt_seconds(prompt) + (answer - 1) * speed.step_seconds(1, answer // 2)
            with suppress(TimeoutError):  # it then took at least this long
                await within(
                    max(_LONGEST_SECONDS / len(requests), 4 * forecast), process.api.complete(tokens, answer)
                )
            counts = (prompt, 0) if answer == 1 else (0, answer)
            engine.probes.append(Work(*counts, time.monotonic() - sent_at, forecast))
