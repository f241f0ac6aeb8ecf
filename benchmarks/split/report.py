"""The figures as tables. What was not measured is left out."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.split.results import DRAFTING, LARGE, MATCHED, ONE, PLAIN, SPLIT, Results
from pdctl.bench.metrics.paired import paired_ratio
from pdctl.bench.report.figures import duration, interval, number, percent
from pdctl.bench.result import Estimate
from pdctl.units import format_size

UNITS = {"GB/s": 1e-9, "s": 1, "ms": 1e3, "tokens": 1, "tokens/s": 1, "%": 100}
Cells = Sequence[str]


class Line(NamedTuple):
    row: str
    measure: str
    unit: str
    ours: str  # two names of figures
    theirs: str
    beside: str


def _lines(results: Results) -> Iterator[Line]:
    def paired(row: str, measure: str, unit: str, figure: str, other: str, own: str = SPLIT) -> Line:
        return Line(row, measure, unit, f"{figure} {own}", f"{figure} {other}", results.title(other))

    yield paired("gaps", "a long prompt beside four streams: its speed", "tokens/s", "speed", MATCHED)
    yield paired("gaps", "the streams' p95 gap meanwhile", "ms", "gap", MATCHED)
    yield paired("gaps", "a long prompt beside four streams: its time", "s", "beside streams", LARGE)
    yield paired("gaps", "the streams' p95 gap meanwhile", "ms", "gap", LARGE)
    yield paired("prompt", "a lone prompt: its first token", "s", "prompt", ONE)
    yield paired("stream", "a lone stream: its token gap", "ms", "stream", ONE)
    yield paired("chats", "eight chats at once", "s", "chats", ONE)
    yield paired("burst", "four prompts at once", "s", "burst", ONE)
    yield paired("speculation", "speculation: an answer that copies", "tokens/s", "copying", PLAIN, DRAFTING)
    yield paired("speculation", "speculation: four answers in prose", "tokens/s", "prose", PLAIN, DRAFTING)
    longest, usual = f"follow-up longest {SPLIT}", f"follow-up median {SPLIT}"
    yield Line("follow-up", "a stream's longest gap beside a follow-up", "ms", longest, usual, "its median")
    for name, model in ((SPLIT, "the main model"), (PLAIN, "the second model")):
        for figure, title, unit in (("prompt", "prompt speed", "tokens/s"), ("gap", "token gap", "ms")):
            pair = f"forecast {figure} {name}", f"measured {figure} {name}"
            yield Line("forecast", f"the forecast's {title}, for {model}", unit, *pair, "measured")
    transfer, recipe = "KV transfer of 100 MiB into a running decode", "NIXL, taskset and the toy proxy"
    yield Line("transfer", transfer, "GB/s", "kv tmpfs", "kv memcpy", "one thread's memcpy")
    yield Line("nixl", transfer, "GB/s", "kv tmpfs", "kv sm,self,tcp", "NIXL, `sm,self,tcp`")
    yield Line("nixl", transfer, "GB/s", "kv tmpfs", "kv tcp", "NIXL, `tcp`")
    yield Line("recipe", "first token of 2,500", "s", "ttft split", "ttft recipe", recipe)
    yield Line("start", "`up` to ready", "s", "start split", "start bare", "a bare engine's start")
    yield Line("start", "a kill to proven again", "s", "heal", "start bare", "a bare engine's start")
    yield Line("commands", "`pdctl --help`", "ms", "help", "python", "a bare Python start")
    yield Line("commands", "`pdctl status`", "ms", "status", "python", "a bare Python start")


def spread(values: Sequence[float], unit: str) -> str:
    low, middle, high = (number(value * UNITS[unit]) for value in (min(values), median(values), max(values)))
    return f"{middle} {unit}" + (f" ({low}–{high})" if low != high else "")


def _table(header: Cells, rows: Sequence[Cells]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if rows else ""


def _ratio(results: Results, row: str, ratio: Estimate) -> Cells:
    is_close = ratio.low <= 1 <= ratio.high and row != "forecast"  # which is no contest
    doubts = ", too close to call" * is_close + ", on an unsteady machine" * (row in results.unsteady)
    return interval(ratio, "×") + doubts, str(ratio.rounds)


def _ratios(results: Results) -> Iterator[Cells]:
    if ratio := results.rate_ratio:
        (_, ours), (rival, theirs) = results.rates.items()
        cells = f"{interval(ours)} a second", f"{results.title(rival)}, tuned", f"{interval(theirs)} a second"
        yield "sustained rate with 90% on target", *cells, *_ratio(results, "rate", ratio)
    for line in _lines(results):
        mine, other = results.figures.get(line.ours, []), results.figures.get(line.theirs, [])
        # One forecast stands against every round.
        if ratio := paired_ratio(mine * len(other) if line.row == "forecast" else mine, other):
            values = [f"{number(median(each) * UNITS[line.unit])} {line.unit}" for each in (mine, other)]
            yield line.measure, values[0], line.beside, values[1], *_ratio(results, line.row, ratio)


def _turns(results: Results) -> str:
    rows = [
        [
            results.title(turn.setup) + ("" if turn.is_final else " (choosing the rival)"),
            str(turn.step_tokens or ""),
            number(turn.rate),
            f"{percent(turn.attainment)} of {turn.requests}" + ", queue grew" * turn.queue_grew,
            *map(number, (turn.slowest_first_token, turn.longest_gap)),
        ]
        for turn in results.turns
    ]
    return _table(["turn", "step", "requests a second", "on target", "TTFT max, ms", "ITL max, ms"], rows)


def _transfers(results: Results) -> str:
    scaling = results.figures.get("scaling", [])
    rows = [
        [format_size(size), duration(1000 * seconds), spread([size / seconds], "GB/s")]
        for size, seconds in zip(scaling[::2], scaling[1::2], strict=True)
    ]
    return _table(["KV", "tmpfs transfer", "speed"], rows)


def render(results: Results) -> str:
    """As Markdown."""
    idle = results.figures.get("idle cpu")
    parts = [
        f"{results.conditions}. Figures are medians. A ratio pairs the turns of each round, and has its 95%"
        " interval.",
        _table(["measure", "pdctl", "beside", "its figure", "ratio", "rounds"], list(_ratios(results))),
        "\n".join(f"- `{row}`: {fact}" for row, fact in results.facts.items()),
        _turns(results),
        _transfers(results),
        f"When idle, a deployment used {spread(idle, '%')} of one core." if idle else "",
        *(f"Warning: during `{row}`, {change}." for row, change in results.unsteady.items()),
        *(f"Warning: {fault}" for fault in results.faults),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
