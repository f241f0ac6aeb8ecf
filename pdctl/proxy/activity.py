"""The last minutes' requests, for `pdctl top`. It names keys, so only the control socket gives it out.

The proxy only counts, in slots of a few seconds. The reader adds slots up, those of several proxies too.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from heapq import nsmallest
from math import log
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdctl.proxy.request.record import RequestRecord

SLOT_SECONDS = 5
KEPT_SLOTS = 120
RECENT_SLOTS = 12  # only these keep their counts by name, which may be thousands
LISTED_REQUESTS = 100
BUCKETS_PER_E = 50  # a time is counted under its rounded logarithm, and so to within 1%
_NOTHING = (0, 0, 0, 0.0)


def _counts() -> dict[Any, int]:
    return defaultdict(int)


@dataclass
class Slot:
    number: int  # of the monotonic clock, which all processes share
    # By bucket, of streams only: a whole answer hides both.
    first_token: dict[int, int] = field(default_factory=_counts)
    token_gap: dict[int, int] = field(default_factory=_counts)  # a stream's longest, and its others' mean
    # By key.
    requests: dict[str, int] = field(default_factory=_counts)
    prompt_tokens: dict[str, int] = field(default_factory=_counts)
    answer_tokens: dict[str, int] = field(default_factory=_counts)
    kv_tokens: dict[str, int] = field(default_factory=_counts)  # of prompts handed over, by "PREFILL DECODE"


class Activity:
    """A long request is counted in every slot, so that it shows before it ends. No token costs anything."""

    def __init__(self, under_way: "set[RequestRecord]") -> None:
        self._under_way = under_way
        self._slots = deque([Slot(int(monotonic() / SLOT_SECONDS))], KEPT_SLOTS)
        # Of each request: its prompt, KV and answer tokens, and the time of its last token.
        self._counted: dict[RequestRecord, tuple[int, int, int, float]] = {}

    def end(self, record: "RequestRecord") -> None:
        if record in self._under_way:
            self._count(record, self._counted.pop(record, _NOTHING))
            self._slots[-1].requests[record.client] += 1

    def sweep(self, now: float) -> None:
        if (number := int(now / SLOT_SECONDS)) > self._slots[-1].number:
            self._count_all(now)
            self._slots.append(Slot(number))
            if len(self._slots) > RECENT_SLOTS + 1:
                old = self._slots[-RECENT_SLOTS - 2]
                self._slots[-RECENT_SLOTS - 2] = Slot(old.number, old.first_token, old.token_gap)

    def report(self, since: int) -> dict[str, Any]:
        """The slots from that number on, and the oldest requests."""
        self._count_all(monotonic())
        records = self._under_way
        return {
            "slots": [slot for slot in self._slots if slot.number >= since],
            "stages": Counter(map(attrgetter("stage"), records)),
            "active": Counter(map(attrgetter("client"), records)),
            "requests": list(map(_describe, nsmallest(LISTED_REQUESTS, records, attrgetter("began")))),
        }

    def _count_all(self, now: float) -> None:
        counted = self._counted
        self._counted = {each: self._count(each, counted.get(each, _NOTHING)) for each in self._under_way}
        # A stall shows while it lasts, as a bucket with no token in it yet.
        if earliest := min(filter(None, (each.last_token_at for each in self._under_way)), default=0):
            self._slots[-1].token_gap[_bucket(now - earliest)] += 0

    def _count(
        self, record: "RequestRecord", counted: tuple[int, int, int, float]
    ) -> tuple[int, int, int, float]:
        slot, (prompt, kv, answer, last_at) = self._slots[-1], counted
        slot.prompt_tokens[record.client] += record.prompt_tokens - prompt
        slot.answer_tokens[record.client] += record.answer_tokens - answer
        if not kv and record.stage == "decode" and record.mode == "split" and len(record.engines) > 1:
            kv = record.prompt_tokens
            slot.kv_tokens[f"{record.engines[-2].name} {record.engines[-1].name}"] += kv
        if record.last_token_at:
            if not last_at:
                answer, last_at = 1, record.first_token_at
                slot.first_token[_bucket(last_at - record.began)] += 1
            tokens, seconds = record.answer_tokens - answer, record.last_token_at - last_at
            if longest := record.recent_gap:
                slot.token_gap[_bucket(longest)] += 1
                tokens, seconds, record.recent_gap = tokens - 1, seconds - longest, 0.0
            if tokens > 0:
                slot.token_gap[_bucket(seconds / tokens)] += tokens
        return record.prompt_tokens, kv, record.answer_tokens, record.last_token_at


def _bucket(seconds: float) -> int:
    return round(log(max(seconds, 1e-4)) * BUCKETS_PER_E)


def _describe(record: "RequestRecord") -> dict[str, Any]:
    return {
        "id": record.id,
        "client": record.client,
        "model": record.model,
        "stage": record.stage,
        "engine": record.engines[-1].name if record.engines and record.stage != "queue" else "",
        "began": record.began,
        "prompt_tokens": record.prompt_tokens,
        "answer_tokens": record.answer_tokens,
    }
