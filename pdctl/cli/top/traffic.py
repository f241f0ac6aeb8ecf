"""The proxies' activity, added up. It is kept here too, and so outlasts a proxy that is replaced."""

import json
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from math import exp
from pathlib import Path
from typing import Any

from pdctl.proxy.activity import BUCKETS_PER_E, KEPT_SLOTS, RECENT_SLOTS, SLOT_SECONDS

_ANSWER_SECONDS = 1.0
Document = dict[str, Any]


@dataclass(frozen=True)
class Latency:
    median: float | None = None  # over the last minute
    longest: float | None = None
    slots: tuple[float | None, ...] = ()  # the longest in each, the newest last


@dataclass(frozen=True)
class KeyUse:
    name: str
    active: int
    requests: int  # that ended in the last minute
    prompt_rate: float  # tokens a second
    answer_rate: float


@dataclass(frozen=True)
class Traffic:
    problem: str = ""  # why there is nothing to show
    first_token: Latency = Latency()
    token_gap: Latency = Latency()
    keys: list[KeyUse] = field(default_factory=list)  # the busiest first
    flows: list[tuple[str, str, float]] = field(default_factory=list)  # prefill, decode, tokens a second
    stages: Counter[str] = field(default_factory=Counter)
    requests: list[Document] = field(default_factory=list)  # the oldest first


class TrafficReader:
    def __init__(self) -> None:
        self._slots: defaultdict[int, dict[Path, Document]] = defaultdict(dict)  # by number and by proxy
        self._longest: dict[tuple[str, int], float] = {}  # by chart and by slot
        self._newest: dict[Path, int] = {}  # each proxy's slot, which may have grown since

    def read(self, scratch: str | None, now: float) -> Traffic:
        """A dismissed proxy still serves its open connections, so there may be several."""
        reports, problem = {}, "The proxy does not answer." if scratch else "No proxy is running."
        for path in Path(scratch).glob("proxy-*") if scratch else ():
            with suppress(OSError, HTTPException):
                if path.is_socket():
                    if report := _ask(path, self._newest.get(path, 0)):
                        reports[path] = report
                    else:
                        problem = "Requests show after the next `pdctl up`."
        return self.take(reports, now, "" if reports else problem)

    def take(self, reports: dict[Path, Document], now: float, problem: str = "") -> Traffic:
        current, slots = int(now / SLOT_SECONDS), self._slots
        for path, report in reports.items():
            for slot in report["slots"]:
                number = self._newest[path] = slot["number"]
                slots[number][path] = slot
                for chart in ("first_token", "token_gap"):
                    if buckets := _total(slots[number].values(), chart):
                        self._longest[chart, number] = _seconds(max(buckets, key=int))
        for number in [each for each in slots if each < current - RECENT_SLOTS]:
            del slots[number]
        shown = range(current - KEPT_SLOTS + 1, current + 1)
        self._longest = {key: value for key, value in self._longest.items() if key[1] >= shown.start}
        recent = [slot for by_proxy in slots.values() for slot in by_proxy.values()]
        seconds = max(now - min(slots, default=current) * SLOT_SECONDS, SLOT_SECONDS)

        def latency(chart: str) -> Latency:
            bars = tuple(self._longest.get((chart, number)) for number in shown)
            longest = max(filter(None, bars[-RECENT_SLOTS - 1 :]), default=None)
            return Latency(_median(_total(recent, chart)), longest, bars)

        active = _total(reports.values(), "active")
        ended, prompts, answers = (
            _total(recent, name) for name in ("requests", "prompt_tokens", "answer_tokens")
        )
        names = sorted(prompts.keys() | active, key=lambda name: (-prompts[name] - answers[name], name))
        requests = [each for report in reports.values() for each in report["requests"]]
        return Traffic(
            problem,
            latency("first_token"),
            latency("token_gap"),
            [KeyUse(n, active[n], ended[n], prompts[n] / seconds, answers[n] / seconds) for n in names],
            [
                (pair.split()[0], pair.split()[1], tokens / seconds)
                for pair, tokens in _total(recent, "kv_tokens").most_common()
            ],
            _total(reports.values(), "stages"),
            sorted(requests, key=lambda each: each["began"]),
        )


def _ask(path: Path, since: int) -> Document | None:
    """None from the proxy of an earlier release."""
    connection = HTTPConnection("proxy")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(_ANSWER_SECONDS)
        connection.sock.connect(str(path))
        connection.request("GET", f"/activity?since={since}")
        with connection.getresponse() as reply:
            return json.loads(reply.read()) if reply.status == 200 else None


def _total(documents: Iterable[Document], name: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for document in documents:
        total.update(document[name])
    return total


def _median(buckets: Counter[str]) -> float | None:
    left = buckets.total() / 2
    for bucket in sorted(+buckets, key=int):
        if (left := left - buckets[bucket]) <= 0:
            return _seconds(bucket)
    return None


def _seconds(bucket: str) -> float:
    return exp(int(bucket) / BUCKETS_PER_E)
