"""Compare a window with the forecast, and rank the causes on one scale: how much longer a request takes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pdctl.doctor.slow import kernels, load, machine
from pdctl.doctor.slow.cost import Cost, Unseen, Verdict
from pdctl.doctor.slow.window import Engine, Window, Work

_WORTH_NAMING = 1.15
# How far from its forecast a healthy deployment may be.
_MEASURED_ERROR, _ESTIMATED_ERROR = 1.5, 2.0
Kind = Literal["machine", "forecast", "waiting"]


class Cause(NamedTuple):
    id: str
    summary: str
    judge: Callable[[Window, Engine], Verdict]
    # It makes steps slower than forecast, the forecast counts it, or requests wait for their steps.
    kind: Kind


CAUSES = (
    Cause("neighbours", "Other programs run on the engines' cores", machine.neighbours, "machine"),
    Cause("throttling", "A cgroup's CPU quota stops the engines", machine.throttling, "machine"),
    Cause("steal", "The hypervisor gives the cores to other guests", machine.steal, "machine"),
    Cause("swapping", "The engines' memory is read back from disk", machine.swapping, "machine"),
    Cause("remote-memory", "An engine's memory is on another NUMA node", machine.remote_memory, "machine"),
    Cause("clock", "The cores run below their nominal frequency", machine.clock, "machine"),
    Cause(
        "slow-format",
        "The dtype or weight format has no fast kernel on this CPU",
        kernels.slow_format,
        "forecast",
    ),
    Cause(
        "hidden-instructions", "The CPU's AMX or AVX-512 is hidden", kernels.hidden_instructions, "forecast"
    ),
    Cause("small-kv-cache", "The KV cache is too small for the load", load.small_cache, "waiting"),
    Cause("bottleneck", "The {role} role is the bottleneck", load.bottleneck, "waiting"),
    Cause("cache-misses", "Prompts never hit the cache", load.cache_misses, "forecast"),
)


@dataclass(frozen=True)
class Finding:
    id: str
    summary: str
    slowdown: float
    kind: Kind
    engine: str  # where it costs most
    evidence: str
    fix: str


@dataclass(frozen=True)
class Report:
    name: str
    source: str  # "traffic", or "probes" for pdctl's own requests
    seconds: float
    basis: str  # of the forecast
    prompt_tokens: int  # of the request that the costs are for
    answer_tokens: int
    work: dict[str, dict[str, float]]  # by engine, a Work's fields
    slowdown: float | None  # the time that it took, over the forecast's
    unexplained: float | None  # what is left of that without the causes
    tolerance: float
    is_healthy: bool
    causes: list[Finding]
    not_checked: dict[str, str]  # each with the reason


def explain(window: Window) -> Report:
    forecast = window.forecast
    findings, not_checked = [], dict(_blind_spots(window))
    work = _work(window)
    left = {name: each.seconds for name, each in work.items()}  # without the causes in the machine
    # An engine counts by its part of a request's time.
    parts = [each.request_seconds(window.lengths) / window.replicas(each) for each in window.engines]
    for cause in CAUSES:
        costs = []
        for engine, part in zip(window.engines, parts, strict=True):
            verdict = cause.judge(window, engine)
            if isinstance(verdict, Unseen):
                not_checked[cause.id] = verdict.reason
            elif verdict:
                costs.append((part / sum(parts), verdict, engine))
        gains = {engine.name: max(1, cost.slowdown) for _, cost, engine in costs if cause.kind == "machine"}
        finding = _finding(cause, costs)
        # An engine may have a small part in a request, and a large one in the work that was timed.
        if finding and max(finding.slowdown, _speed_up(work, gains)) >= _WORTH_NAMING:
            findings.append(finding)
            left = {name: seconds / gains.get(name, 1) for name, seconds in left.items()}

    has_forecast = forecast.prompt_tokens_per_second or forecast.token_gap_seconds
    slowdown = unexplained = None
    if not has_forecast:
        not_checked["forecast"] = forecast.basis
    elif work and "forecast" not in not_checked:
        planned = sum(each.forecast_seconds for each in work.values())
        slowdown = sum(each.seconds for each in work.values()) / planned
        unexplained = max(1.0, sum(left.values()) / planned)
    for each in window.engines:
        if each.is_stalled:
            not_checked[each.name] = "it had requests all along, and finished no step"
        elif each.name not in work:
            not_checked[each.name] = "it finished no work in the window"
    all_serve = sum(not each.is_stalled for each in window.engines) == len(window.plan.instances)
    tolerance = _MEASURED_ERROR if forecast.is_measured else _ESTIMATED_ERROR
    return Report(
        name=window.plan.name,
        source="probes" if any(each.probes for each in window.engines) else "traffic",
        seconds=window.seconds,
        basis=forecast.basis,
        prompt_tokens=window.lengths.prompt,
        answer_tokens=window.lengths.answer,
        work={name: each._asdict() for name, each in work.items() if has_forecast},
        slowdown=slowdown,
        unexplained=unexplained,
        tolerance=tolerance,
        is_healthy=all_serve and not findings and unexplained is not None and unexplained <= tolerance,
        causes=sorted(findings, key=lambda each: -each.slowdown),
        not_checked=not_checked,
    )


def _finding(cause: Cause, costs: list[tuple[float, Cost, Engine]]) -> Finding | None:
    """`costs` has each engine's share of the forecast, which is a time with the cause or one without it."""
    if not costs:
        return None
    if cause.kind == "forecast":
        slowdown = 1 / (1 - sum(share * (1 - 1 / cost.slowdown) for share, cost, _ in costs))
    else:
        slowdown = 1 + sum(share * max(0, cost.slowdown - 1) for share, cost, _ in costs)
    _, worst, engine = max(costs, key=lambda each: each[0] * (each[1].slowdown - 1))
    summary = cause.summary.format(role=engine.instance.role)
    return Finding(cause.id, summary, slowdown, cause.kind, engine.name, *worst[1:])


def _speed_up(work: Mapping[str, Work], gains: Mapping[str, float]) -> float:
    """Of all that work, were each engine so many times as fast."""
    faster = sum(each.seconds / gains.get(name, 1) for name, each in work.items())
    return sum(each.seconds for each in work.values()) / faster if faster else 1


def _blind_spots(window: Window) -> Iterator[tuple[str, str]]:
    seen = {each.name for each in window.engines}
    yield from (
        (each.name, "it is not serving; see `pdctl status`")
        for each in window.plan.instances
        if each.name not in seen
    )
    if not window.inputs.on_cpu:
        yield "devices", "pdctl does not read an accelerator's clocks, power or other users"
    if any(sample.sent for each in window.engines if each.probes for sample in each.samples):
        yield "forecast", "clients' requests arrived during pdctl's own; run this again"


def _work(window: Window) -> dict[str, Work]:
    if probed := [each for each in window.engines if each.probes]:
        return {each.name: Work._make(map(sum, zip(*each.probes, strict=True))) for each in probed}
    served = {each.name: work for each in window.engines if (work := _served(window, each))}
    busy = {name: min(1, work.seconds / window.seconds) for name, work in served.items()}
    busy |= {each.name: 1 for each in window.engines if each.is_behind}
    for engine in (each for each in window.engines if each.name in served and window.inputs.on_cpu):
        work = served[engine.name]
        served[engine.name] = work._replace(seconds=work.seconds / _crowding(window, engine, busy))
    return served


def _crowding(window: Window, engine: Engine, busy: Mapping[str, float]) -> float:
    """The forecast gives it all cores in reach, and its nodes' bandwidth. Busy engines share those."""
    on_cores = on_nodes = 0.0
    for each in window.engines:
        if each.reach & engine.reach:
            on_cores += busy.get(each.name, 0)
        elif {*each.instance.memory_nodes} & {*engine.instance.memory_nodes}:
            on_nodes += busy.get(each.name, 0)
    lengths, shared = window.lengths, replace(engine.speed, nodes=engine.speed.nodes / (1 + on_nodes))
    return max(1, on_cores) * max(
        1, engine.request_seconds(lengths, shared) / engine.request_seconds(lengths)
    )


def _served(window: Window, engine: Engine) -> Work | None:
    """vLLM times each request, and those of one step all count that step."""
    counters = ("gap_seconds", "gaps") if engine.streams else ("prefill_seconds", "finished")
    seconds, timed = map(engine.gained, counters)
    if not (seconds and (steps := min(timed, engine.gained("steps")))):
        return None
    prompts, lengths, speed = int(engine.gained("computed_tokens")), window.lengths, engine.speed
    if engine.streams:
        if all(each.metrics.running + each.metrics.waiting <= 1 for each in engine.samples):
            prompts = 0  # a prompt is timed only as a gap in another stream
        step = speed.step_seconds(round(engine.batch), lengths.context)
        forecast = steps * step + prompts / speed.prompt_rate(lengths.prompt)
    else:
        each = max(1, round(prompts / timed))
        cached = max(0, round(engine.gained("finished_prompt_tokens") / timed) - each)
        forecast = timed * speed.prompt_seconds(each, cached)
    answers = int(engine.gained("generated_tokens")) if engine.streams else 0
    return Work(prompts, answers, seconds * steps / timed, forecast)
