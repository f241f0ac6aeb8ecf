import pytest

from pdctl.bench.loadgen.request import Recording
from pdctl.bench.metrics.summary import summarize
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
