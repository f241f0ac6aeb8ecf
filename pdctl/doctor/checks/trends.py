"""What a log shows over time, though none of its lines is an error."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from pdctl.doctor.facts import Facts
from pdctl.doctor.hits import Hit, seen
from pdctl.doctor.log_timeline import ENGINE_BEGINS, Timeline
from pdctl.doctor.statistics import EngineStatistics

_TREND = 3  # lines of statistics; fewer may be one slow step
_RECENT = 12  # two minutes, at vLLM's default interval
_FULL_PERCENT = 97
_CONNECTOR = re.compile(r"connector with name|kv_connector\W{1,6}\w{1,40}Connector")
_CACHE_IS_MADE = re.compile(r"KV cache size: |# \w{3,4} blocks: |init engine \(profile")

Series = list[EngineStatistics]


def trends(facts: Facts) -> Iterator[Hit]:
    """In each engine's statistics, since its server last came up."""
    for timeline in facts.timelines:
        by_engine: dict[str, Series] = defaultdict(list)
        for statistics in timeline.statistics:
            if statistics.position > timeline.last_ready:
                by_engine[statistics.engine].append(statistics)
        for series in by_engine.values():
            yield from _stall(timeline, series)
            pressed = [
                each
                for each in series[-_RECENT:]
                if each.preemptions or (each.is_working and each.waiting and each.kv_percent >= _FULL_PERCENT)
            ]
            if len(pressed) >= _TREND:
                yield _trend("kv-cache-preempts", timeline, pressed, "a full cache")
            # pdctl's proxy sends short prompts straight to decode, and its canary proves the transfer.
            if timeline.name in facts.instances or series[-1].transferred_percent != 0:
                continue
            computed = [each for each in series if each.prompt_rate and each.transferred_percent == 0]
            if len(computed) >= 2 and timeline.role == "decode":
                yield _trend("decode-recomputes", timeline, computed, "prompts computed and none received")


def _stall(timeline: Timeline, series: Series) -> Iterator[Hit]:
    """Requests are in the engine at the log's end, and no token is made.

    A long prefill also makes none, but its cache grows. After one such line, V1 logs the rest at DEBUG.
    """
    last = series[-1]
    same = takewhile(lambda each: each.is_stalled and each.kv_percent == last.kv_percent, series[::-1])
    stalled = list(same)[::-1]
    is_sure = len(stalled) >= _TREND
    is_growing = len(series) > len(stalled) and series[-len(stalled) - 1].is_stalled
    if not stalled or (not is_sure and (is_growing or timeline.last_work > last.position)):
        return
    has_connector = last.transferred_percent is not None or any(
        _CONNECTOR.search(line.text) for line in timeline.lines.values()
    )
    rule_id = "kv-wait-endless" if has_connector and not last.running else "engine-hangs"
    yield _trend(rule_id, timeline, stalled, "no progress", certain=is_sure)


def _trend(rule_id: str, timeline: Timeline, series: Series, what: str, *, certain: bool = True) -> Hit:
    first, last = (timeline.time_of(each.position) for each in (series[0], series[-1]))
    span = f", over {(last - first).total_seconds():.0f} s" if first and last and last > first else ""
    count = f"{len(series)} lines" if len(series) > 1 else "the last line"
    evidence = f"{timeline.lines[series[-1].position].text[:400]}\n{what} in {count} of statistics{span}"
    return replace(seen(rule_id, evidence, certain=certain), timeline=timeline, position=series[0].position)


def garbage(facts: Facts) -> Iterator[Hit]:
    for timeline in facts.timelines:
        for position in timeline.garbage[:1]:
            hit = seen("output-garbage", timeline.lines[position].text[:400])
            yield replace(hit, timeline=timeline, position=position)


def second_engine(facts: Facts) -> Iterator[Hit]:
    if len({line.text for line in facts.lines if re.search(r"_VISIBLE_DEVICES=\d", line.text)}) > 1:
        return
    for timeline in facts.timelines:
        holder, ends = -1, {*timeline.deaths, *timeline.relaunches}
        for position, line in timeline.lines.items():
            if timeline.phases[position] == "stopping" or position in ends:
                holder = -1
            elif _CACHE_IS_MADE.search(line.text):
                holder = position
            elif (
                holder >= 0
                and re.search(ENGINE_BEGINS, line.text)
                and not re.search("_DP[1-9]", line.process)
            ):
                evidence = f"{timeline.lines[holder].text[:200]}\nand later: {line.text[:60]}"
                hit = seen("second-engine-on-device", evidence, certain=False)
                yield replace(hit, timeline=timeline, position=position)


CHECKS = (trends, garbage, second_engine)
