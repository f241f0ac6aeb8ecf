"""All that was seen of a deployment in a few seconds. The causes are pure functions of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from pdctl.engine.metrics import EngineMetrics
from pdctl.host.activity import Activity, Clock, ThreadTime
from pdctl.host.machine import Host
from pdctl.plan.forecast.speed import EngineSpeed
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.result import Forecast, Instance, Plan
from pdctl.topology.workload import Lengths

_NEVER_RAN = ThreadTime(0, 0)
_LEAST_WORK = 0.2  # seconds of a thread; an idle engine needs some to answer for its metrics


class Sample(NamedTuple):
    """One look at an engine."""

    metrics: EngineMetrics
    sent: int = 0  # requests that the proxy has there
    queued: int = 0  # in the proxy, for any engine


class Work(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    seconds: float
    forecast_seconds: float


@dataclass
class Engine:
    instance: Instance
    speed: EngineSpeed  # as forecast for a lone request
    streams: bool  # whether it writes answers
    pids: Sequence[int] = ()
    remote_share: float = 0  # of its memory, off the planned NUMA nodes
    samples: list[Sample] = field(default_factory=list)
    clocks: list[Clock] = field(default_factory=list)
    probes: list[Work] = field(default_factory=list)  # pdctl's own requests

    @property
    def name(self) -> str:
        return self.instance.name

    @property
    def reads(self) -> bool:
        """Whether prompts are its job."""
        return self.instance.role != "decode"

    @property
    def reach(self) -> set[int]:
        return {*self.instance.cpus, *self.instance.borrow_cpus}

    def gained(self, counter: str) -> float:
        return float(getattr(self.samples[-1].metrics, counter) - getattr(self.samples[0].metrics, counter))

    @property
    def batch(self) -> float:
        """Its mean number of streams in a step."""
        return max(1, (self.gained("gaps") or self.gained("generated_tokens")) / max(1, self.gained("steps")))

    @property
    def is_behind(self) -> bool:
        """Whether it has work, and has yet to count any. A prompt counts only when it is done."""
        last = self.samples[-1]
        return bool(last.sent or last.metrics.has_work) and not self.gained("steps")

    @property
    def is_stalled(self) -> bool:
        """Whether it was behind from the window's start to its end."""
        first = self.samples[0]
        return self.is_behind and bool(first.sent or first.metrics.has_work) and not self.probes

    def request_seconds(self, lengths: Lengths, speed: EngineSpeed | None = None) -> float:
        """The forecast for its part of a request."""
        speed = speed or self.speed
        prompt = speed.prompt_seconds(lengths.uncached, lengths.cached) if self.reads else 0
        step = speed.step_seconds(round(self.batch), lengths.context) if self.streams else 0
        return prompt + lengths.answer * step


@dataclass(frozen=True)
class Window:
    plan: Plan
    inputs: Inputs
    engines: Sequence[Engine]
    seconds: float
    before: Activity
    after: Activity
    own_pids: frozenset[int]  # all of the deployment's processes
    cpu_info: Mapping[str, str]  # from /proc/cpuinfo
    recent_requests: int = 0  # that clients sent in the last half hour
    recent: Lengths | None = None  # their mean
    better_ratio: Sequence[str] = ()  # lines for the topology

    @property
    def host(self) -> Host:
        assert self.inputs.host
        return self.inputs.host

    @property
    def forecast(self) -> Forecast:
        assert self.plan.forecast
        return self.plan.forecast

    @cached_property
    def lengths(self) -> Lengths:
        """Of the request that costs are told for: the window's mean one, a recent one, or the plan's."""
        usual = self.recent or Lengths(self.forecast.prompt_tokens, self.forecast.answer_tokens)
        last = [each for each in self.engines if each.instance.role != "prefill" and not each.probes]
        if (requests := sum(each.gained("finished") for each in last)) < 2:
            return usual
        prompt, answer = (
            max(1, round(sum(each.gained(counter) for each in last) / requests))
            for counter in ("finished_prompt_tokens", "finished_answer_tokens")
        )
        return Lengths(prompt, answer, prompt * usual.cached // usual.prompt)

    def replicas(self, engine: Engine) -> int:
        return sum(each.instance.role == engine.instance.role for each in self.engines)

    def cpu_seconds(self, pid: int) -> float:
        now, then = self.after.processes.get(pid), self.before.processes.get(pid)
        return max(0, now.seconds - (then.seconds if then else 0)) if now else 0

    def cpu_time(self, cpus: set[int], kind: str) -> float:
        known = cpus & self.before.cpus.keys() & self.after.cpus.keys()
        return float(
            sum(getattr(self.after.cpus[n], kind) - getattr(self.before.cpus[n], kind) for n in known)
        )

    def seconds_at_work(self, engine: Engine) -> float:
        if engine.probes:
            return sum(each.seconds for each in engine.probes)
        return self.seconds * fmean(each.metrics.running > 0 for each in engine.samples)

    def team(self, engine: Engine) -> list[ThreadTime]:
        """The times of the threads that do its computing, which wait for each other after every kernel."""
        times = [_NEVER_RAN]
        for pid in engine.pids:
            for thread, now in self.after.threads[pid].items():
                then = self.before.threads[pid].get(thread, _NEVER_RAN)
                times.append(ThreadTime(now.ran - then.ran, now.waited - then.waited))
        # One that shares its core runs less, but wants it as long. One of idle priority only waits.
        longest, wanted = max(each.ran for each in times), max(map(sum, times))
        return [
            each for each in times if each.ran > longest / 20 and sum(each) > max(_LEAST_WORK, wanted / 3)
        ]
