import random

import pytest

from pdctl.bench.experiments.compare import ONE_ENGINE, REPLICAS
from pdctl.bench.experiments.lineup import in_turn
from pdctl.bench.experiments.verdict import SPLIT, TOO_CLOSE, judge
from pdctl.bench.result import Run
from tests.bench.builders import outcome, run_of


def repeated(ttft, stall, noise=0.01, targets=None, error=""):
    def run(factor):
        streams = [outcome(0, ttft * factor, [stall * factor] + [0.05] * 3000)] * 2
        return run_of(*streams, outcome(0, ttft * factor, error=error), targets=targets)

    return [run(factor) for factor in (1 - noise, 1, 1 + noise)]


@pytest.mark.parametrize(
    ("split", "replicas", "one", "start", "winner"),
    [
        ((1, 0.1), (1, 2), (1, 1), "Split: it beats", SPLIT),
        ((3, 2), (2, 2), (1, 2), "Don't split", ONE_ENGINE),
        ((3, 0.1), (2, 2), (1, 2), "It is a trade", None),
        ((1, 1), (1.03, 1), (5, 5), TOO_CLOSE, None),
        ((1, 1, 0.3), (1.2, 1, -0.3), (0.8, 1, -0.3), TOO_CLOSE, None),
        ((3, 0.1, 0, {"itl": 500}), (1, 2, 0, {"itl": 500}), (1, 2, 0, {"itl": 500}), "Split: ", SPLIT),
        ((1, 0.1, 0, None, "cut"), (2, 2), (3, 2), "Don't split", REPLICAS),
    ],
)
def test_verdicts(split, replicas, one, start, winner):
    verdict = judge({SPLIT: repeated(*split), REPLICAS: repeated(*replicas), ONE_ENGINE: repeated(*one)})
    assert (verdict[0][: len(start)], verdict[1]) == (start, winner)


@pytest.mark.parametrize(
    ("one", "tuned", "verdict", "winner"),
    [
        ((1, 4), (2, 0.1), "Don't split: this workload runs better as tuned (median first", "tuned"),
        ((1, 4), (2, 0.3), "It is a trade: compared with tuned, splitting wins on longest token gap", None),
        (
            (1, 4),
            (4, 0.3),
            ". Compared with tuned, splitting wins on longest token gap 100 ms against 300",
            None,
        ),
    ],
)
def test_the_verdict_speaks_of_the_tuned_rival(one, tuned, verdict, winner):
    found = judge({SPLIT: repeated(3, 0.1), ONE_ENGINE: repeated(*one), "tuned": repeated(*tuned)}, "tuned")
    assert verdict in found[0]
    assert found[1] == winner


def test_one_run_gives_no_verdict():
    assert judge({SPLIT: repeated(1, 1), REPLICAS: repeated(9, 9)[:1]})[0].startswith("No verdict")


def winner_on_a_drifting_machine(seed, slowness):
    """The machine wanders and slows down steadily, and each figure of each turn has noise of its own."""
    chance, runs, speed = random.Random(seed), {label: [] for label in slowness}, 1
    for number in range(6):
        for label in in_turn(slowness, number):
            speed *= chance.lognormvariate(-0.03, 0.05)
            keys = ("p99_itl_ms", "max_itl_ms", "median_ttft_ms", "median_tpot_ms")
            times = {key: slowness[label] / speed * chance.lognormvariate(0, 0.1) for key in keys}
            output = speed / slowness[label] * chance.lognormvariate(0, 0.1)
            runs[label].append(
                Run(completed=9, duration=1, request_throughput=1, output_throughput=output, **times)
            )
    return judge(runs)[1]


def test_noise_and_drift_name_no_winner_but_a_true_difference_does():
    def winners(split):
        return [winner_on_a_drifting_machine(seed, {SPLIT: split, REPLICAS: 1}) for seed in range(40)]

    assert winners(1).count(None) >= 38
    assert winners(0.65).count(SPLIT) >= 38
    assert winners(1.5).count(REPLICAS) >= 38
