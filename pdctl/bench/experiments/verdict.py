"""What the rounds of a split deployment and of its rivals add up to, in a sentence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from pdctl.bench.experiments.sustained import RateSearch
from pdctl.bench.metrics.paired import CONFIDENCE, paired_ratio
from pdctl.bench.report.figures import duration, interval, number, percent
from pdctl.bench.result import Estimate, Run

SPLIT = "split"
MARGIN = 1.05  # a smaller difference is not worth acting on, however steady
TOO_CLOSE = "Too close to call"
TOO_FEW = "No verdict: that takes at least two whole rounds of the split layout and of an unsplit one."

Verdict = tuple[str, str | None]  # the sentence, and the winner's label if there is one


@dataclass(frozen=True)
class Measure:
    name: str
    read: Callable[[Run], float | None]
    show: Callable[[float], str] = duration
    higher_is_better: bool = False
    is_share: bool = False

    def ratio(self, ours: Sequence[Run], theirs: Sequence[Run], level: float = CONFIDENCE) -> Estimate | None:
        return paired_ratio([*map(self._positive, ours)], [*map(self._positive, theirs)], level)

    def _positive(self, run: Run) -> float | None:
        """A share of none counts as half a request, so that it has a ratio."""
        value = self.read(run)
        return 0.5 / (run.completed + run.failed) if self.is_share and value == 0 else value


ANSWERED = Measure("requests answered", lambda r: r.completed / (r.completed + r.failed), percent, True, True)
ATTAINMENT = Measure(
    "requests on target", lambda r: r.sustained_attainment if r.targets else None, percent, True, True
)
OTHERS = (
    Measure("p99 token gap", lambda run: run.ms("p99", "itl")),
    Measure("longest token gap", lambda run: run.ms("max", "itl")),
    Measure("median first token", lambda run: run.ms("median", "ttft")),
    Measure("median time per token", lambda run: run.ms("median", "tpot")),
    Measure("output", lambda run: run.output_throughput, "{:,.1f} tokens/s".format, True),
)
MEASURES = (ANSWERED, ATTAINMENT, *OTHERS)


def ratios(ours: Sequence[Run], theirs: Sequence[Run]) -> dict[str, Estimate]:
    return {measure.name: ratio for measure in MEASURES if (ratio := measure.ratio(ours, theirs))}


def _is_above(ratio: Estimate) -> bool:
    return ratio.low > 1 and ratio.value > MARGIN


def _advantage(
    ours: Sequence[Run], theirs: Sequence[Run], measures: Sequence[Measure], level: float = CONFIDENCE
) -> str | None:
    """Our clearest win."""
    wins = []
    for measure in measures:
        high, low = (ours, theirs) if measure.higher_is_better else (theirs, ours)
        if (ratio := measure.ratio(high, low, level)) and _is_above(ratio):
            mine, other = (
                median(v for r in runs if (v := measure.read(r)) is not None) for runs in (ours, theirs)
            )
            wins.append((ratio.low, f"{measure.name} {measure.show(mine)} against {measure.show(other)}"))
    return max(wins)[1] if wins else None


def _trade(ours: Sequence[Run], theirs: Sequence[Run], level: float) -> tuple[str | None, str | None]:
    """What we gain and what we lose. Failures settle it, or else the user's targets, if they can.

    It takes a win at `level` to say anything. A loss that makes it a trade needs only the usual one.
    """
    for measures in ([ANSWERED], [ATTAINMENT], OTHERS):
        if _advantage(ours, theirs, measures, level) or _advantage(theirs, ours, measures, level):
            return _advantage(ours, theirs, measures), _advantage(theirs, ours, measures)
    return None, None


def judge(runs: Mapping[str, Sequence[Run]], tuned: str | None = None) -> Verdict:
    """Each label's runs are in the order of the rounds. It always speaks of the rival `tuned`."""
    rivals = {label: group for label, group in runs.items() if len(group) > 1}
    split = rivals.pop(SPLIT, None)
    if not split or not rivals:
        return TOO_FEW, None
    if not any(run.completed for group in (split, *rivals.values()) for run in group):
        return "No verdict: every request failed.", None
    # Of many intervals, one misses by chance. So they share the chance that one may have.
    level = 1 - (1 - CONFIDENCE) / (len(MEASURES) * len(rivals))
    trades = {label: _trade(split, group, level) for label, group in rivals.items()}

    def beats(one: str, other: str) -> bool:
        gain, loss = _trade(rivals[one], rivals[other], level)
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
        verdict, winner = f"{TOO_CLOSE}: split and {label} differ by no more than the rounds do.", None
    if tuned in trades and label != tuned:
        verdict += f" Compared with {tuned}, {_balance(*trades[tuned])}."
    return verdict, winner


def _balance(gain: str | None, loss: str | None) -> str:
    sides = [f"{verb} on {text}" for verb, text in (("wins", gain), ("loses", loss)) if text]
    return f"splitting {', and '.join(sides) or 'makes no clear difference'}"


def judge_rates(search: RateSearch) -> Verdict:
    rivals = [label for label in search.labels if label != SPLIT]
    if len(search.rounds) < 2 or not rivals:
        return TOO_FEW, None
    rival = search.best(rivals)
    ratio = search.ratio(SPLIT, rival)
    leader = SPLIT if ratio.value > 1 else rival
    if not any(each[leader].is_on_target for each in search.rounds):
        return "No verdict: even the best layout met the targets at no rate that was tried.", None
    rates = " against ".join(number(search.rate(label).value) for label in (SPLIT, rival))
    facts = f"split sustains {interval(ratio, '×')} the rate of {rival}, {rates} requests a second."
    if leader == SPLIT and all(_is_above(search.ratio(SPLIT, label)) for label in rivals):
        return f"Split: {facts}", SPLIT
    if _is_above(search.ratio(rival, SPLIT)):
        return f"Don't split: {facts}", rival
    return f"{TOO_CLOSE}: {facts}", None
