import math

import numpy as np
import pytest

from pdctl.bench.metrics import neighbours
from pdctl.bench.metrics.paired import around, paired_ratio
from pdctl.host.activity import CpuTime


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (3, 4.303), (6, 2.571), (100, 1.984)])
def test_the_interval_is_students(count, quantile):
    logs = np.linspace(0, 0.1, count)
    error = logs.std(ddof=1) / math.sqrt(count)
    assert math.log(around(1, logs).high) == pytest.approx(quantile * error, rel=0.002)


def test_a_drift_that_both_share_does_not_widen_the_interval():
    ratio = paired_ratio([1.2, 2.4, None, 4.8, 9], [1, 2, 3, 4])
    assert (ratio.value, ratio.rounds) == (pytest.approx(1.2), 3)
    assert 1.15 < ratio.low < ratio.high < 1.25


def test_only_what_others_take_of_the_engines_cores_counts(monkeypatch):
    clock = [0]

    class Process:
        def children(self, recursive):
            return []

        def cpu_affinity(self):
            return [2]

        def cpu_times(self):
            return (0.5 * clock[0], 0, 0, 0)

    def cpu_times():  # CPU 1 is offline
        return {0: CpuTime(clock[0], 0), 2: CpuTime(0.7 * clock[0], 0.1 * clock[0])}

    monkeypatch.setattr(neighbours, "monotonic", lambda: clock[0])
    monkeypatch.setattr(neighbours.psutil, "Process", Process)
    monkeypatch.setattr(neighbours, "read_cpu_times", cpu_times)
    with neighbours.watching({2}, shares := []):
        clock[0] = 10
    assert shares == [pytest.approx(0.3)]
    assert not neighbours.load_change([0.3, 0.35])
    assert "0% of the cores in one turn and 30%" in neighbours.load_change([0, 0.3])
