"""The rate that each set-up sustains with 90% of requests on target, and how sure their ratio is.

One turn is too short to say whether a rate passes, and a bisection never recovers from a wrong answer. So
every turn counts towards one curve of the share on target against the rate, and the next turn runs near
that curve's crossing of 90%.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import geometric_mean

import numpy as np
from numpy.typing import NDArray

from pdctl.bench.experiments.lineup import in_turn
from pdctl.bench.metrics.paired import WIDEST, around
from pdctl.bench.metrics.slo import REQUIRED_ATTAINMENT
from pdctl.bench.result import Estimate, Run

# The curve is logistic in the rate's logarithm. These are the crossings and slopes that it may have.
_CROSSINGS = np.linspace(-3, 3, 301)[:, None]
_SLOPES = np.geomspace(2, 50, 12)[None, :]
_PRIOR = -(_CROSSINGS**2) / 2 - 2 * np.log(_SLOPES / 10) ** 2  # the same for every set-up
# One turn's own crossing is off by about a tenth, with its arrivals and the machine's speed just then.
_SCATTER = np.exp(-(((_CROSSINGS - _CROSSINGS.T) / 0.12) ** 2) / 2)
MOST_SAMPLES = 20  # that a turn counts as, since its requests share one queue and miss together
OFFSETS = (1.15, 0.95)  # of a round's rates from the estimates, so that turns fall on both sides
MAX_CHANGE = 1.6  # from one turn to the next
MIN_REQUESTS = 10  # with fewer, 90% means all of them


@lru_cache(maxsize=512)  # the jackknife asks for each turn many times
def _evidence(log_rate: float, samples: int, share: float) -> NDArray[np.float64]:
    """The log-likelihood of one turn's share on target, for each crossing and slope."""
    odds = math.log(REQUIRED_ATTAINMENT / (1 - REQUIRED_ATTAINMENT)) - _SLOPES * (log_rate - _CROSSINGS)
    likelihood = np.exp(samples * (share * odds - np.logaddexp(0, odds)))
    # Not with `@`, whose threads would go on spinning into the next turn.
    scattered: NDArray[np.float64] = np.log(np.einsum("ij,jk", _SCATTER, likelihood) + 1e-300)
    return scattered


def _opened(found: Estimate, *, below: bool, above: bool) -> Estimate:
    """Turns that all fall on one side of the crossing can't bound it on the other."""
    ends = {"low": 0 if below else found.low, "high": found.value * WIDEST if above else found.high}
    return found.model_copy(update=ends)


@dataclass
class RateSearch:
    labels: Collection[str]
    start: float  # a guess, in requests a second
    seconds: float  # of a turn, roughly
    least: int = MIN_REQUESTS
    rounds: list[dict[str, Run]] = field(default_factory=list)

    def next_round(self) -> tuple[dict[str, float], int]:
        """Each set-up's rate, and the number of requests, which is the same for all."""
        rates = dict.fromkeys(self.labels, self.start)
        for label in rates if self.rounds else ():
            last = float(self.rounds[-1][label].request_rate)
            wanted = self._crossing(label, self.rounds) * OFFSETS[len(self.rounds) % 2]
            rates[label] = float(f"{np.clip(wanted, last / MAX_CHANGE, last * MAX_CHANGE):.3g}")
        return rates, max(self.least, round(self.seconds * geometric_mean(rates.values())))

    def play_round(self, turn: Callable[[str, int, float, int], Run]) -> None:
        """`turn` takes a label, the round's number, a rate and a count."""
        (rates, count), number = self.next_round(), len(self.rounds)
        self.rounds.append({each: turn(each, number, rates[each], count) for each in in_turn(rates, number)})

    def rate(self, label: str) -> Estimate:
        found = self._estimate(lambda rounds: self._crossing(label, rounds))
        return _opened(found, below=self._always(label, False), above=self._always(label, True))

    def ratio(self, ours: str, theirs: str) -> Estimate:
        found = self._estimate(lambda rounds: self._crossing(ours, rounds) / self._crossing(theirs, rounds))
        below, above = (self._always(ours, side) or self._always(theirs, not side) for side in (False, True))
        return _opened(found, below=below, above=above)

    def best(self, labels: Collection[str]) -> str:
        return max(labels, key=lambda label: self._crossing(label, self.rounds))

    def caveat(self, label: str) -> str:
        """Says so if its rate lies outside those that were tried."""
        if self._always(label, True):
            return f"{label} met the targets in every turn, so its rate may be higher"
        if self._always(label, False):
            return f"{label} met the targets in no turn, so its rate may be lower, or none"
        return ""

    def _always(self, label: str, on_target: bool) -> bool:
        return all(each[label].is_on_target == on_target for each in self.rounds)

    def _estimate(self, figure: Callable[[Sequence[dict[str, Run]]], float]) -> Estimate:
        """The jackknife. It leaves out whole rounds, so what their turns share does not count as noise."""
        rounds = self.rounds
        without = (figure([*rounds[:index], *rounds[index + 1 :]]) for index in range(len(rounds)))
        return around(figure(rounds), [(len(rounds) - 1) * math.log(value) for value in without])

    def _crossing(self, label: str, rounds: Sequence[dict[str, Run]]) -> float:
        """The mean of the crossings, each weighted by how well it explains the turns."""
        fit = _PRIOR.copy()
        for run in (each[label] for each in rounds):
            place, samples = math.log(float(run.request_rate) / self.start), run.completed + run.failed
            fit += _evidence(place, min(MOST_SAMPLES, samples), run.sustained_attainment)
        weights = np.exp(fit - fit.max())
        return self.start * math.exp((weights * _CROSSINGS).sum() / weights.sum())
