import random

import numpy as np
import pytest

from pdctl.bench.experiments.sustained import RateSearch
from pdctl.bench.experiments.verdict import SPLIT, judge_rates
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.metrics.slo import queue_grew
from pdctl.bench.report.figures import interval
from pdctl.bench.result import Run
from pdctl.bench.workloads.workload import arrival_times

RIVAL = "one engine"


def queue(rate, count, speed, seed, servers=1):
    """One prompt in five takes 4 s, and the others 0.3 s. So one server's capacity is about 1 a second."""
    outcomes, free = [], [0.0] * servers
    for index, sent in enumerate(arrival_times(count, rate, 1, seed).tolist()):
        done = max(sent, free.pop(free.index(min(free)))) + (4 if index % 5 == 2 else 0.3) / speed
        free.append(done)
        outcomes.append(RequestOutcome(BenchRequest(1, 1), sent, chunks=[done]))
    return outcomes


def race(seed, speed, target=8, seconds=30, rounds=8):
    """The split is `speed` times as fast, and has a target as much tighter. So that is the true ratio."""
    chance, machine = random.Random(seed), [1.0]

    def turn(label, number, rate, count):
        machine[0] *= chance.lognormvariate(-0.01, 0.04)
        own = speed if label == SPLIT else 1
        outcomes = queue(rate, count, own * machine[0] * chance.lognormvariate(0, 0.08), 100 * seed + number)
        share = np.mean([each.ttft <= target / own for each in outcomes])
        speeds = {"duration": 1, "request_throughput": 1, "output_throughput": 1, "request_rate": rate}
        return Run(completed=count, attainment=share, queue_grew=queue_grew(outcomes), **speeds)

    search = RateSearch([SPLIT, RIVAL], 0.6, seconds)
    for _ in range(rounds):
        search.play_round(turn)
    return search


@pytest.mark.slow
def test_noise_and_drift_name_no_winner():
    assert sum(judge_rates(race(seed, 1))[1] is None for seed in range(40)) >= 37


@pytest.mark.slow
@pytest.mark.parametrize(("speed", "winner"), [(2, SPLIT), (0.5, RIVAL)])
def test_a_true_difference_is_found_and_lies_in_the_interval(speed, winner):
    searches = [race(seed, speed) for seed in range(30)]
    ratios = [search.ratio(SPLIT, RIVAL) for search in searches]
    assert sum(judge_rates(search)[1] == winner for search in searches) >= 26
    assert sum(ratio.low < speed < ratio.high for ratio in ratios) >= 26


def test_a_loose_target_does_not_let_a_rate_above_capacity_pass():
    rates = [race(seed, 1, target=1000).rate(RIVAL).value for seed in range(5)]
    assert 0.7 < np.median(rates) < 1


def test_targets_that_nobody_meets_give_no_verdict():
    search = race(0, 2, target=0.01)
    assert judge_rates(search)[0].startswith("No verdict")
    assert "in no turn" in search.caveat(SPLIT)


@pytest.mark.parametrize(("servers", "count"), [(1, 30), (1, 600), (8, 600)])
def test_a_queue_grows_above_capacity_and_not_below(servers, count):
    for load, grows in ((0.8, False), (1.25, True)):
        found = [queue_grew(queue(load * servers, count, 1, seed, servers)) for seed in range(10)]
        assert found == [grows] * 10


def test_rates_that_were_never_exceeded_have_no_upper_bound_and_no_tie():
    search = race(0, 1, target=1000, rounds=1)
    search.rounds *= 4
    assert interval(search.rate(SPLIT)).count("(over ") == 1
    assert interval(search.ratio(SPLIT, RIVAL)).endswith("(unbounded)")
