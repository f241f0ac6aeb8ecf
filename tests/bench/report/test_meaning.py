import pytest

from pdctl.bench.report.meaning import conclusion_of
from pdctl.bench.result import Report
from tests.bench.builders import outcome, run_of


@pytest.mark.parametrize(
    ("run", "sentence"),
    [
        (
            run_of(outcome(0, 1.5, [0.02, 0.18]), request_rate=0.5),
            "At 0.5 requests a second, a typical answer began after 1.50 s and then came at 10.0 tokens a"
            " second, which is faster than people read; the longest pause within an answer was 180 ms.",
        ),
        (
            run_of(outcome(0, 0.2, [0.5]), outcome(0, 1, error="cut"), targets={"ttft": 300}),
            "With 2 at a time, a typical answer began after 200 ms and then came at 2.00 tokens a second,"
            " which is no faster than people read; the longest pause within an answer was 500 ms;"
            " 1 of 2 requests failed; 50% of requests met your targets.",
        ),
        (
            run_of(*[outcome(0, 0.2)] * 3, max_concurrency=1),
            "With 1 at a time, a typical answer began after 200 ms.",
        ),
        (run_of(outcome(0, 1, error="cut")), ""),
    ],
)
def test_a_run_is_put_into_plain_words(run, sentence):
    assert conclusion_of(Report(kind="run", runs=[run])) == sentence
