from pdctl.bench.report.tables import tables_of, warnings_of
from pdctl.bench.result import Report
from tests.bench.builders import outcome, run_of


def test_repeats_show_their_noise():
    runs = [run_of(outcome(0, ttft), label="x") for ttft in (0.1, 0.12, 0.2)]
    assert ["TTFT median, ms", "120 ±50.0"] in tables_of(Report(kind="compare", runs=runs))[0].rows


def test_warnings_are_merged_only_where_they_say_the_same():
    runs = [run_of(*[outcome(0, 1)] * n, outcome(0, 1, error=f"HTTP 50{n}")) for n in (2, 3)]
    starts = [warning[:30] for warning in warnings_of(Report(kind="compare", runs=runs))]
    assert sorted(starts) == [
        *["in 1 of 2 runs: 1 failed: HTTP"] * 2,
        *(f"in 2 of 2 runs: p{p} rests on t" for p in (90, 99)),
    ]
