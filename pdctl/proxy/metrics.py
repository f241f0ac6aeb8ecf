"""What /metrics shows."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from pdctl.proxy.routing.admission import Admission
from pdctl.proxy.routing.quarantine import Quarantine
from pdctl.proxy.shared_counts import SharedCounts
from pdctl.proxy.upstreams.table import UpstreamTable

MODES = ("split", "short", "unified", "fallback", "unsplittable")
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, *(5.0 * 2**step for step in range(8)))
_TOTALS = {
    "retries": "Attempts made after an engine failed.",
    "fallbacks": "Requests that one role served alone, because the other had no engine.",
    "resumes": "Streams continued after their engine failed.",
    "handovers": "Requests sent to decode with a handle to prefill's KV.",
    "missing_handles": "Prefill replies without a handle, after which decode computed the prompt again.",
    "releases": "Handles given back unread.",
    "canaries": "Canaries that ended.",
    "failed_canaries": "Canaries that failed.",
    "failed_usage_writes": "Failed writes to the usage file, whose figures then wait in memory.",
}


class Histogram:
    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = name, meaning
        self._counts = [0] * (len(_BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS, seconds)] += 1
        self._sum += seconds

    def family(self) -> Metric:
        bounds = [*map(str, _BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(f"pdctl_{self._name}_seconds", self._meaning, buckets, self._sum)


class ProxyMetrics:
    """Counts are plain integers, read at a scrape: the library's take a lock for each increment."""

    def __init__(self, upstreams: UpstreamTable, admission: Admission, quarantine: Quarantine) -> None:
        self.requests: defaultdict[tuple[str, str], int] = defaultdict(int)  # by route and outcome
        self.routed = dict.fromkeys(MODES, 0)
        self.totals = dict.fromkeys(_TOTALS, 0)
        self._upstreams, self._admission, self._quarantine = upstreams, admission, quarantine
        self.shared: SharedCounts | None = None  # under a supervisor
        self._prompt_tokens = upstreams.prompt_tokens
        self._progress, self._progressed_at = 0, 0.0
        self._process = ProcessCollector(registry=None)
        self.queue_seconds = Histogram("queue", "Wait for a free place on an engine.")
        self.prefill_seconds = Histogram("prefill", "Time that a prefill engine took.")
        self.first_token_seconds = Histogram(
            "first_token", "Time to a stream's first token, or a whole answer."
        )

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        families = self.save()
        if self.shared:
            self.shared.add_others(families)
        return families

    def save(self) -> list[Metric]:
        """This process's own figures, which the deployment's other proxies can then read."""
        families = [*self._families(), *self._process.collect()]
        if self.shared:
            self.shared.save(families)
        return families

    def leave_engines_counts(self) -> None:
        """To a successor, which reads the same engines, or their tokens would count twice."""
        self._prompt_tokens = deepcopy(self._prompt_tokens)
        self._upstreams.disk.is_counting = False

    def _families(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("pdctl_requests", "Finished requests.", labels=("route", "outcome"))
        for labels, count in self.requests.items():
            requests.add_metric(labels, count)
        routed = CounterMetricFamily("pdctl_routed", "Requests by the way they took.", labels=("mode",))
        for mode, count in self.routed.items():
            routed.add_metric((mode,), count)
        usable = GaugeMetricFamily("pdctl_engine_up", "1 if it takes new work.", labels=("engine", "role"))
        load = GaugeMetricFamily("pdctl_engine_in_flight", "Requests on it.", labels=("engine", "role"))
        tokens = CounterMetricFamily(
            "pdctl_prompt_tokens", "By where their KV came from.", labels=("engine", "role", "source")
        )
        partners = GaugeMetricFamily(
            "pdctl_engine_partners", "Engines that it has passed a canary with.", labels=("engine", "role")
        )
        for labels, sources in self._prompt_tokens.items():
            for source, amount in sources.items():
                tokens.add_metric((*labels, source), amount)
        for engine in self._upstreams.engines.values():
            if engine.progressed_at > self._progressed_at:
                self._progress, self._progressed_at = self._progress + 1, engine.progressed_at
            if engine.partners is not None:
                partners.add_metric((engine.name, engine.role), len(engine.partners))
            usable.add_metric((engine.name, engine.role), engine.health.is_usable)
            load.add_metric((engine.name, engine.role), engine.usage.holds)
        yield from (requests, routed, usable, load, tokens, partners)
        yield from self._upstreams.disk.families()
        for durations in (self.queue_seconds, self.prefill_seconds, self.first_token_seconds):
            yield durations.family()
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"pdctl_{name}", meaning, self.totals[name])
        yield CounterMetricFamily(
            "pdctl_progress", "Rises while engines compute. An outer proxy goes by it.", self._progress
        )
        yield CounterMetricFamily(
            "pdctl_ejections", "Times that an engine was taken out.", self._upstreams.ejections
        )
        yield CounterMetricFamily(
            "pdctl_quarantines",
            "Times that a request was found to kill engines.",
            self._quarantine.convictions,
        )
        yield GaugeMetricFamily(
            "pdctl_queue_depth", "Requests that wait for a place.", self._admission.queued
        )
        yield GaugeMetricFamily(
            "pdctl_active_requests", "Requests that hold a place.", self._admission.active
        )
        yield GaugeMetricFamily(
            "pdctl_degraded", "1 while a role has no engine.", self._upstreams.is_degraded
        )
