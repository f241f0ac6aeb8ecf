"""Compare a window with the forecast, and rank the causes on one scale: how much longer a request takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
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
        if finding := _finding(cause, costs):
            findings.append(finding)

    work = _work(window)
    has_forecast = forecast.prompt_tokens_per_second or forecast.token_gap_seconds
    slowdown = unexplained = None
    if not has_forecast:
        not_checked["forecast"] = forecast.basis
    elif work and "forecast" not in not_checked:
        slowdown = sum(w.seconds for w in work.values()) / sum(w.forecast_seconds for w in work.values())
        explained = prod(each.slowdown for each in findings if each.kind == "machine")
        unexplained = max(1.0, slowdown / explained)
    not_checked |= {
        each.name: "it finished no work in the window" for each in window.engines if each.name not in work
    }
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
        is_healthy=not findings and unexplained is not None and unexplained <= tolerance,
        causes=sorted(findings, key=lambda each: -each.slowdown),
        not_checked=not_checked,
    )


def _finding(cause: Cause, costs: list[tuple[float, Cost, Engine]]) -> Finding | None:
    """`costs` has each engine's share of the forecast, which is a time with the cause or one without it."""
    if cause.kind == "forecast":
        slowdown = 1 / (1 - sum(share * (1 - 1 / cost.slowdown) for share, cost, _ in costs))
    else:
        slowdown = 1 + sum(share * max(0, cost.slowdown - 1) for share, cost, _ in costs)
    if slowdown < _WORTH_NAMING:
        return None
    _, worst, engine = max(costs, key=lambda each: each[0] * (each[1].slowdown - 1))
    summary = cause.summary.format(role=engine.instance.role)
    return Finding(cause.id, summary, slowdown, cause.kind, engine.name, *worst[1:])


def _blind_spots(window: Window) -> Iterator[tuple[str, str]]:
    seen = {each.name for each in window.engines}
    yield from ((each.name, "it is not serving") for each in window.plan.instances if each.name not in seen)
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
    for engine in (each for each in window.engines if each.name in served):
        # The forecast gives each engine all cores within its reach, so those that work at once share them.
        users = sum(busy.get(each.name, 0) for each in window.engines if each.reach & engine.reach)
        work = served[engine.name]
        served[engine.name] = work._replace(
            seconds=work.seconds / (max(1, users) if window.inputs.on_cpu else 1)
        )
    return served


def _served(window: Window, engine: Engine) -> Work | None:
    """vLLM times each request, and those of one step all count that step."""
    counters = ("gap_seconds", "gaps") if engine.streams else ("prefill_seconds", "finished")
    seconds, timed = map(engine.gained, counters)
    if not (seconds and (steps := min(timed, engine.gained("steps")))):
        return None
    prompts, lengths, speed = int(engine.gained("computed_tokens")), window.lengths, engine.speed
    if engine.streams:
        step = speed.step_seconds(round(engine.batch), lengths.context)
        forecast = steps * step + prompts / speed.prompt_rate(lengths.prompt)
    else:
        each = max(1, round(prompts / timed))
        cached = max(0, round(engine.gained("finished_prompt_tokens") / timed) - each)
        forecast = timed * speed.prompt_seconds(each, cached)
    answers = int(engine.gained("generated_tokens")) if engine.streams else 0
    return Work(prompts, answers, seconds * steps / timed, forecast)
