"""What repeated runs of a split deployment and of its rivals add up to, in a sentence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from pdctl.bench.report.figures import duration, percent
from pdctl.bench.result import Run

SPLIT = "split"
MARGIN = 1.05  # a smaller difference is not worth acting on, however steady


@dataclass(frozen=True)
class Measure:
    name: str
    read: Callable[[Run], float | None]
    show: Callable[[float], str] = duration
    higher_is_better: bool = False


ANSWERED = Measure(
    "requests answered", lambda run: run.completed / (run.completed + run.failed), percent, True
)
ATTAINMENT = Measure("requests on target", lambda run: run.attainment, percent, True)
OTHERS = (
    Measure("p99 token gap", lambda run: run.ms("p99", "itl")),
    Measure("longest token gap", lambda run: run.ms("max", "itl")),
    Measure("median first token", lambda run: run.ms("median", "ttft")),
    Measure("median time per token", lambda run: run.ms("median", "tpot")),
    Measure("output", lambda run: run.output_throughput, "{:,.1f} tokens/s".format, True),
)


def _advantage(ours: Sequence[Run], theirs: Sequence[Run], measures: Sequence[Measure]) -> str | None:
    """Our clearest win. A win means that every run of ours beat every run of theirs.

    With three runs each, chance alone does that for a given measure one time in twenty.
    """
    wins = []
    for measure in measures:
        mine, other = ([v for run in runs if (v := measure.read(run)) is not None] for runs in (ours, theirs))
        high, low = (mine, other) if measure.higher_is_better else (other, mine)
        if high and low and min(high) > max(low) and median(high) > MARGIN * median(low):
            text = f"{measure.name} {measure.show(median(mine))} against {measure.show(median(other))}"
            wins.append((median(low) / median(high), text))
    return min(wins)[1] if wins else None


def _trade(ours: Sequence[Run], theirs: Sequence[Run]) -> tuple[str | None, str | None]:
    """What we gain and what we lose. Failures settle it, or else the user's targets, if they can."""
    for measures in ([ANSWERED], [ATTAINMENT], OTHERS):
        gain, loss = _advantage(ours, theirs, measures), _advantage(theirs, ours, measures)
        if gain or loss:
            return gain, loss
    return None, None


def judge(runs: Mapping[str, Sequence[Run]], tuned: str | None = None) -> tuple[str, str | None]:
    """The verdict, and the winner's label if there is one. It always speaks of the rival `tuned`."""
    whole = {label: [run for run in group if not run.interrupted] for label, group in runs.items()}
    rivals = {label: group for label, group in whole.items() if len(group) > 1}
    split = rivals.pop(SPLIT, None)
    if not split or not rivals:
        return (
            "No verdict: that takes at least two whole runs of the split layout and of an unsplit one.",
            None,
        )
    if not any(run.completed for group in (split, *rivals.values()) for run in group):
        return "No verdict: every request failed.", None
    trades = {label: _trade(split, group) for label, group in rivals.items()}

    def beats(one: str, other: str) -> bool:
        gain, loss = _trade(rivals[one], rivals[other])
        return bool(gain and not loss)

    # The verdict is about the rival that does best against the split, and of equals about the strongest.
    def weakness(label: str) -> tuple[int, int, bool]:
        gain, loss = trades[label]
        return 2 * bool(gain) + (not loss), sum(beats(other, label) for other in rivals), label != tuned

    label = min(rivals, key=weakness)
    gain, loss = trades[label]
    if gain and loss:
        verdict, winner = f"It is a trade: compared with {label}, {_balance(gain, loss)}.", None
    elif gain:
        verdict, winner = f"Split: it beats each unsplit layout ({gain} as {label}).", SPLIT
    elif loss:
        verdict, winner = f"Don't split: this workload runs better as {label} ({loss}).", label
    else:
        verdict, winner = f"Split and {label} can't be told apart on this workload.", None
    if tuned in trades and label != tuned:
        verdict += f" Compared with {tuned}, {_balance(*trades[tuned])}."
    return verdict, winner


def _balance(gain: str | None, loss: str | None) -> str:
    sides = [f"{verb} on {text}" for verb, text in (("wins", gain), ("loses", loss)) if text]
    return f"splitting {', and '.join(sides) or 'makes no clear difference'}"
