import pytest

from pdctl.bench.metrics.breakdown import Counters, break_down, change_since


def counters(answered, seconds, routed, **decode):
    sums = dict(zip(("first_token", "queue", "prefill"), seconds, strict=True))
    proxy = {f"pdctl_{stage}_seconds_sum": value for stage, value in sums.items()}
    return Counters({**proxy, "pdctl_first_token_seconds_count": answered}, routed, decode)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_breakdown_adds_up_and_counts_only_completed_transfers(ranks):
    before = counters(5, (9, 1, 5), {"split": 5}, transfers=5, transfer_seconds=1, failed_loads=0)
    copies = {"transfers": 5 + 6 * ranks, "transfer_seconds": 1 + 0.3 * ranks, "failed_loads": 2}
    after = counters(15, (19, 2, 11), {"split": 13, "short": 2}, **copies)

    parts = break_down(after.since(before))

    assert (parts.queue_ms, parts.prefill_ms) == pytest.approx((100, 600))
    assert (parts.transfer_ms, parts.decode_ms, parts.split_share) == pytest.approx((30, 270, 0.6))
    assert before.since(after) is None


def test_a_transfer_that_decode_publishes_late_is_waited_for(monkeypatch):
    before = counters(0, (0, 0, 0), {"split": 0}, transfers=0, transfer_seconds=0, failed_loads=0)
    readings = (counters(2, (2, 0, 1), {"split": 2}, transfers=n, transfer_seconds=0.1) for n in (1, 2))
    monkeypatch.setattr("pdctl.bench.metrics.breakdown.read_counters", lambda _: next(readings))
    assert break_down(change_since(before, None)).split_share == 1


def test_handles_that_decode_ignored_are_not_a_split():
    change = counters(4, (4, 0, 2), {"split": 4}, transfers=0, transfer_seconds=0, failed_loads=0)
    assert break_down(change).split_share == 0
