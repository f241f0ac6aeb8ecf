"""Ratios with intervals, from rounds in which each set-up had a turn.

A machine's speed drifts, so a figure is held only against the other set-up's figure of the same round.
"""

import math
from collections.abc import Sequence

import numpy as np

from pdctl.bench.result import Estimate

CONFIDENCE = 0.95
LEAST_SPREAD = 0.01  # of a logarithm; a few rounds that agree exactly do so by chance
WIDEST = 1e6


def _student(degrees: int, confidence: float) -> float:
    """The two-sided quantile. With t = √degrees tan(angle), the angle's density is a power of a cosine."""
    angles = np.linspace(0, math.pi / 2, 20_000)
    mass = np.cumsum(np.cos(angles) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, angles))


def around(value: float, logs: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """`value`, as uncertain as the mean of `logs` is."""
    reach = math.inf
    if (count := len(logs)) > 1:
        spread = max(LEAST_SPREAD, float(np.std(logs, ddof=1)))
        reach = _student(count - 1, confidence) * spread / math.sqrt(count)
    factor = math.exp(min(reach, math.log(WIDEST)))
    return Estimate(value=value, low=value / factor, high=value * factor, rounds=count)


def paired_ratio(
    ours: Sequence[float | None], theirs: Sequence[float | None], confidence: float = CONFIDENCE
) -> Estimate | None:
    """The geometric mean of the rounds' ratios. A round in which either has no figure is left out."""
    logs = [math.log(mine / other) for mine, other in zip(ours, theirs, strict=False) if mine and other]
    return around(math.exp(np.mean(logs)), logs, confidence) if logs else None
