"""Latency targets, as `--goodput` gives them."""

import re
from collections.abc import Mapping, Sequence
from statistics import median

from pdctl.bench.loadgen.request import RequestOutcome
from pdctl.errors import BadInputError

METRICS = ("ttft", "tpot", "itl", "e2el")
REQUIRED_ATTAINMENT = 0.9
QUEUE_SLACK = 1.05
MAX_MS = 1e15  # the most that a result holds
EXAMPLE = "--goodput ttft:2000 tpot:100 itl:500"

Targets = Mapping[str, float]  # metric: milliseconds


def parse_targets(texts: Sequence[str]) -> Targets:
    targets = {}
    for pair in " ".join(texts).lower().split():
        metric, _, value = pair.rstrip(",").partition(":")
        number = float(value.removesuffix("ms")) if re.fullmatch(r"\d*\.?\d+(e\d+)?(ms)?", value) else 0
        if metric not in METRICS or not 0 < number <= MAX_MS:
            raise BadInputError(
                f"{pair!r} is not a target: one of {', '.join(METRICS)}, a colon,"
                " and milliseconds above 0, up to 1e15",
                f"write {EXAMPLE}",
            )
        targets[metric] = number
    return targets


def meets(outcome: RequestOutcome, targets: Targets) -> bool:
    """`itl` bounds the request's longest gap: `tpot` already bounds the mean, which hides a stall."""
    seconds = {
        "ttft": outcome.ttft,
        "tpot": outcome.tpot,
        "itl": outcome.itls.max(initial=0) if "itl" in targets else 0,
        "e2el": outcome.e2el,
    }
    return not outcome.error and all(seconds[metric] <= limit / 1000 for metric, limit in targets.items())


def queue_grew(outcomes: Sequence[RequestOutcome]) -> bool:
    """Whether prompts were waiting for longer than they took to arrive.

    A short run can then meet its targets, but only since it ends before the queue is long.
    """
    waits = sorted((outcome.sent, outcome.chunks[0]) for outcome in outcomes if outcome.chunks)
    if len(waits) < 10:  # so few may come in a clump
        return False
    waiting, until = 0.0, waits[0][0]
    for sent, answered in waits:
        waiting += max(0, answered - max(sent, until))
        until = max(until, answered)
    arriving = (waits[-1][0] - waits[0][0]) * len(waits) / (len(waits) - 1)
    # Where prompts overlap, one always waits, and the last is answered a usual wait after it came.
    usual = median(answered - sent for sent, answered in waits[: len(waits) // 4])
    return waiting - usual > QUEUE_SLACK * arriving
