"""The goals, and the tables of how they were met. What was not measured is left out."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.split.lineup import LONG_PROMPT
from benchmarks.split.rate import MIX
from benchmarks.split.results import LENDING, NEVER, ONE, PACED, SMALL, SPLIT, UNSPLIT, Results
from pdctl.bench.report.figures import duration, number, percent
from pdctl.units import format_size

UNITS = {"GB/s": 1e-9, "s": 1, "ms": 1e3, "tokens": 1, "tokens/s": 1, "%": 100}
Cells = Sequence[str]

LOADS = {  # figure: its title and its unit
    "prompt": (f"first token of a lone prompt of {LONG_PROMPT:,} tokens", "s"),
    "stream": ("token gap of a lone stream", "ms"),
    "chats": ("eight short chats at once", "s"),
    "burst": ("four prompts of 600 tokens at once", "s"),
    "longest gap": ("longest gap of two streams while the long prompt arrives", "ms"),
    "median gap": ("their median gap meanwhile", "ms"),
    "first token": ("first token of the long prompt beside those streams", "s"),
}
RATE, RATE_GOAL = "highest rate at which 90% meet their targets", 1.3


class Goal(NamedTuple):
    measure: str
    ours: str
    beside: str
    theirs: str
    unit: str
    rule: str  # how the two make one number, and which side of the bound it must be on
    bound: float


SPLIT_GOALS = (  # the figure, our set-up, theirs, the rule and its bound
    ("prompt", LENDING, ONE, "at most", 1.1),
    ("stream", LENDING, ONE, "at most", 1.05),
    ("chats", LENDING, ONE, "at most", 1.05),
    ("burst", LENDING, ONE, "at most", 1.2),
    ("longest gap", LENDING, SMALL, "lower by", 2.5),
    ("first token", PACED, SMALL, "at most", 0.95),
)
TRANSFER, FIRST_TOKEN = "KV transfer of 100 MiB into a running decode", "first token of 2,500"
OVERHEAD_GOALS = (
    Goal(TRANSFER, "kv tmpfs", "one thread's memcpy", "kv memcpy", "GB/s", "at least", 0.8),
    Goal(TRANSFER, "kv tmpfs", "NIXL, `sm,self,tcp`", "kv sm,self,tcp", "GB/s", "at least", 2),
    Goal(TRANSFER, "kv tmpfs", "NIXL, `tcp`", "kv tcp", "GB/s", "at least", 15),
    Goal(FIRST_TOKEN, "ttft split", "NIXL, taskset and the toy proxy", "ttft recipe", "s", "lower by", 2),
    Goal("idle CPU", "idle cpu", "one core", "one core", "%", "at most", 0.03),
    Goal("`up` to ready", "start split", "a bare engine's start", "start bare", "s", "at most", 1.15),
    Goal("`pdctl --help`", "help", "a bare Python start", "python", "ms", "more by", 0.2),
    Goal("`pdctl status`", "status", "a bare Python start", "python", "ms", "more by", 0.4),
)


def spread(values: Sequence[float], unit: str, *, with_unit: bool = True) -> str:
    low, middle, high = (number(value * UNITS[unit]) for value in (min(values), median(values), max(values)))
    return middle + (f" {unit}" if with_unit else "") + (f" ({low}–{high})" if low != high else "")


def judge(rule: str, bound: float, ours: float, theirs: float) -> Cells:
    """The result, the goal, and whether it is met."""
    if rule == "more by":
        more = ours - theirs
        result, wanted, is_met = f"{more:.2f} s more", f"at most {bound} s more", more <= bound
    elif rule == "lower by":
        result, wanted, is_met = f"{theirs / ours:.2f}× lower", f"{bound}× lower", theirs / ours >= bound
    else:
        ratio = ours / theirs
        is_met = ratio >= bound if rule == "at least" else ratio <= bound
        result, wanted = f"{number(ratio)}×", f"{rule} {bound}×"
    return result, wanted, "yes" if is_met else "no"


def _table(header: Cells, rows: Sequence[Cells]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if rows else ""


def _side_by_side(results: Results) -> str:
    figures = results.figures
    setups = [s for s in (LENDING, PACED, NEVER, ONE, SMALL) if any(f"{key} {s}" in figures for key in LOADS)]
    rows = []
    for key, (title, unit) in LOADS.items():
        measured = [figures.get(f"{key} {setup}") for setup in setups]
        if any(measured):
            cells = [spread(values, unit, with_unit=False) if values else "" for values in measured]
            rows.append([f"{title}, {unit}", *cells])
    return _table(["", *map(results.title, setups)], rows)


def _split_goals(results: Results) -> Iterator[Cells]:
    figures, title = results.figures, results.title
    for key, ours, theirs, rule, bound in SPLIT_GOALS:
        if (mine := figures.get(f"{key} {ours}")) and (other := figures.get(f"{key} {theirs}")):
            yield LOADS[key][0], title(ours), title(theirs), *judge(rule, bound, median(mine), median(other))
    split, unsplit = results.rates.get(SPLIT), results.rates.get(UNSPLIT)
    if split and unsplit and split.passed and unsplit.passed:
        result, wanted, met = judge("at least", RATE_GOAL, split.passed, unsplit.passed)
        # The side that seems to lose may go higher, unless it was seen to fail.
        is_decided = (unsplit if met == "yes" else split).failed
        yield (
            RATE,
            title(split.setup),
            title(unsplit.setup),
            result,
            wanted,
            met if is_decided else "undecided",
        )


def _rates(results: Results) -> Iterator[str]:
    if not results.steps:
        return
    limits = ", ".join(f"{metric.upper()} {duration(ms)}" for metric, ms in results.targets.items())
    sentences = [f"{MIX} The targets are {limits}."]
    for side, best in results.rates.items():
        above = f"and not at {number(best.failed)}" if best.failed else "the highest rate tried"
        outcome = f"meets them at {number(best.passed)} requests a second, {above}"
        sentences.append(f"The best {side} layout {outcome if best.passed else 'met them at no rate tried'}.")
    yield " ".join(sentences)
    rows = [
        [
            results.title(step.setup),
            number(step.rate),
            percent(step.attainment),
            *map(number, (step.slowest_first_token, step.longest_gap)),
        ]
        for step in sorted(results.steps, key=lambda step: (step.setup, step.rate))
    ]
    yield _table(["set-up", "requests a second", "on target", "TTFT max, ms", "ITL max, ms"], rows)


def _overheads(results: Results) -> Iterator[str]:
    figures, rows = {**results.figures, "one core": [1.0]}, []
    for goal in OVERHEAD_GOALS:
        if (ours := figures.get(goal.ours)) and (theirs := figures.get(goal.theirs)):
            verdict = judge(goal.rule, goal.bound, median(ours), median(theirs))
            rows.append(
                [goal.measure, spread(ours, goal.unit), goal.beside, spread(theirs, goal.unit), *verdict]
            )
    yield _table(["measure", "pdctl", "beside", "its figure", "result", "goal", "met"], rows)
    scaling = figures.get("scaling", [])
    rows = [
        [format_size(size), duration(1000 * seconds), spread([size / seconds], "GB/s")]
        for size, seconds in zip(scaling[::2], scaling[1::2], strict=True)
    ]
    yield _table(["KV", "tmpfs transfer", "speed"], rows)


def render(results: Results) -> str:
    """As Markdown."""
    figures = results.figures
    facts = [f"{results.conditions}. The figures are medians, with their ranges."]
    if background := figures.get("background"):
        facts.append(
            f"The set-ups stayed up between turns, and used {median(background):.0%} of one core when idle."
        )
    if gaps := figures.get("token_gap"):
        facts.append(f"`token_gap` was the median gap of {results.title(SMALL)}: {spread(gaps, 'ms')}.")
    parts = [
        " ".join(facts),
        _side_by_side(results),
        _table(["measure", "of", "beside", "result", "goal", "met"], list(_split_goals(results))),
        *_rates(results),
        *_overheads(results),
        *(f"Warning: {fault}" for fault in results.faults),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
