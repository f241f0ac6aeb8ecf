"""A report as one HTML file, which needs no network and runs no script."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle

import jinja2

from pdctl.bench.report import charts
from pdctl.bench.report.meaning import conclusion_of
from pdctl.bench.report.tables import facts_of, has_rates, merge_facts, rate_of, tables_of, warnings_of
from pdctl.bench.result import Report, Run
from pdctl.text import printable

TITLES = {
    "run": "Benchmark",
    "sweep": "Highest rate within the targets",
    "compare": "Split or not",
    "tune": "Layout search",
    "report": "Saved runs",
}


def _at_highest_good_rate(runs: Sequence[Run]) -> Run:
    passed = [run for run in runs if run.is_on_target]
    return max(passed, key=rate_of) if passed else min(runs, key=rate_of)


def render_page(report: Report) -> str:
    groups = report.by_label()
    colours = dict(zip(groups, cycle(charts.COLOURS), strict=False))
    swept = has_rates(report)
    shown = [
        (colours[label], [_at_highest_good_rate(runs)] if swept else runs) for label, runs in groups.items()
    ]
    curves = [(colour, runs) for colour, runs in shown if runs[0].curves]
    gaps = [(colour, runs) for colour, runs in shown if runs[0].timeline][: len(charts.COLOURS)]
    rated = [
        (colours[label], [run for run in runs if run.attainment is not None and run.request_rate != "inf"])
        for label, runs in groups.items()
    ]
    source = files("pdctl.bench.report").joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=TITLES[report.kind],
        report=report,
        conclusion=conclusion_of(report),
        facts=facts_of(report),
        tables=tables_of(report),
        warnings=warnings_of(report),
        colours=colours,
        swept=swept,
        distributions=curves and charts.distributions(curves),
        timeline=gaps and charts.gap_timeline(gaps),
        attainment=any(runs for _, runs in rated) and charts.attainment_by_rate(rated),
        environment=merge_facts({label: runs[0].environment for label, runs in groups.items()})
        + [("date", run.date) for run in report.runs[:1] if run.date],
    )
    return printable(page)
