import pytest

from pdctl.bench.breakdown import Counters, break_down, change_since
from pdctl.bench.request import Recording
from pdctl.bench.summary import summarize
from pdctl.bench.targets import parse_targets
from pdctl.errors import BadInputError
from tests.bench.builders import outcome, run_of

OUTCOMES = (
    outcome(0, 0.1, [0.01, 0.03]),
    outcome(1, 0.3, [0.02, 0.02, 0.5]),
    outcome(2, 0.2),
    outcome(3, 0.05, [0.001], error="cut"),
)


def test_figures_follow_vllms_definitions():
    run = run_of(*OUTCOMES).model_dump()
    expected = {
        **{"completed": 3, "failed": 1, "total_input_tokens": 300, "total_output_tokens": 8},
        **{"request_throughput": 0.3, "output_throughput": 0.8, "total_token_throughput": 30.8},
        **{"median_ttft_ms": 200, "p90_ttft_ms": 280, "p99_ttft_ms": 298, "max_ttft_ms": 300},
        **{"mean_tpot_ms": 100, "std_tpot_ms": 80, "max_tpot_ms": 180},  # without the one-token reply
        **{"mean_itl_ms": 116, "median_itl_ms": 20, "max_itl_ms": 500},  # pooled
        **{"median_e2el_ms": 200, "max_e2el_ms": 840},
        **{"max_output_tokens_per_s": 4, "max_concurrent_requests": 1},
    }
    assert {key: run[key] for key in expected} == pytest.approx(expected)
    assert run["output_lens"] == [3, 4, 1, 0]
    assert run["failures"] == {"cut": 1}


def test_tpot_divides_by_the_servers_count_where_a_chunk_holds_several_tokens():
    run = run_of(outcome(0, 0.1, [0.04, 0.04], tokens=9))
    assert (run.ms("mean", "tpot"), run.ms("mean", "itl")) == pytest.approx((10, 40))


@pytest.mark.parametrize(
    ("targets", "good"),
    [({"ttft": 1000}, 3), ({"ttft": 250}, 2), ({"tpot": 10}, 1), ({"tpot": 200}, 3), ({"itl": 200}, 2)],
)
def test_failures_stay_in_the_denominator(targets, good):
    run = run_of(*OUTCOMES, targets=targets)
    assert (run.attainment, run.request_goodput) == (good / 4, good / 10)


def test_a_run_of_failures_has_no_latency_rather_than_a_latency_of_zero():
    run = run_of(OUTCOMES[3], targets={"ttft": 100})
    assert (run.ms("median", "ttft"), run.attainment) == (None, 0)


def test_groups_have_their_own_gaps():
    run = run_of(outcome(0, 0.1, [0.02, 0.9], group="streams"), outcome(0, 5, [3], group="long"))
    assert run.groups["streams"].ms("max", "itl") == pytest.approx(900)


def test_thin_percentiles_are_named():
    def warnings(count):
        return " ".join(run_of(*[outcome(0, 0.1, [0.01] * 20)] * count).warnings)

    assert "p90" in warnings(9)
    assert "p90" not in warnings(10)
    assert "TTFT (99)" in warnings(99)
    assert "ITL" not in warnings(99)
    assert warnings(100) == ""


@pytest.mark.parametrize(
    ("lag", "stalled", "behind"), [(0.001, 0.1, False), (0.05, 0, True), (0.001, 0.5, True)]
)
def test_a_generator_that_fell_behind_says_so(lag, stalled, behind):
    run = summarize(Recording(OUTCOMES, 0, 10, (lag,) * 3, stalled), {})
    assert any("fell behind" in warning for warning in run.warnings) == behind


@pytest.mark.parametrize("text", ["ttft", "ttft:0", "ttft:-1", "ttft:nan", "ttft:1e999", "ttft:1,5", "x:1"])
def test_bad_targets(text):
    with pytest.raises(BadInputError, match="is not a target"):
        parse_targets([text])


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
    monkeypatch.setattr("pdctl.bench.breakdown.read_counters", lambda _: next(readings))
    assert break_down(change_since(before, None)).split_share == 1


def test_handles_that_decode_ignored_are_not_a_split():
    change = counters(4, (4, 0, 2), {"split": 4}, transfers=0, transfer_seconds=0, failed_loads=0)
    assert break_down(change).split_share == 0
