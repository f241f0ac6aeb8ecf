"""The HTML report's charts, as SVG. They hold no text of the user's: the page's legend names the colours."""

import io
import math
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from pdctl.bench.metrics.slo import METRICS, REQUIRED_ATTAINMENT
from pdctl.bench.report.tables import rate_of
from pdctl.bench.result import Run

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
TITLES = {
    "ttft": "Time to first token (TTFT)",
    "tpot": "Time per output token (TPOT)",
    "itl": "Gap between tokens (ITL)",
    "e2el": "End to end (E2EL)",
}
FLOOR_MS = 0.1  # chunks that come in one packet have a gap of 0, which a log axis can't show

Series = Sequence[tuple[str, Sequence[Run]]]  # a colour, and the runs to draw in it


def _svg(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6")
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().split("<svg", 1)[1]


def _milliseconds(axes: Axes) -> None:
    """Logarithmic where the values span more than a factor of ten."""
    low, high = axes.dataLim.intervaly
    if high > 10 * low > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 1000 * low else (1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * high if 0 < high < math.inf else 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set_ylabel("ms")


def distributions(series: Series) -> str:
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, metric in zip(figure.subplots(2, 2).flat, METRICS, strict=True):
        for colour, runs in series:
            for run in runs:
                curve = run.curves.get(metric, [])
                axes.plot([p for p, _ in curve], [max(FLOOR_MS, ms) for _, ms in curve], color=colour, lw=1.4)
        for target in {run.targets[metric] for _, runs in series for run in runs if metric in run.targets}:
            axes.plot([0, 100], [target, target], color="#555555", ls="--", lw=1)
        axes.set(title=TITLES[metric], xlabel="percentile", xlim=(0, 101))
        _milliseconds(axes)
    return _svg(figure)


def gap_timeline(series: Series) -> str:
    """The first run of each series, one above the other on the same scales."""
    figure = Figure(figsize=(10, 0.8 + 1.8 * len(series)), layout="constrained")
    panels = figure.subplots(len(series), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, (colour, runs) in zip(panels, series, strict=True):
        points = runs[0].timeline
        times = [second for second, _, _ in points]
        medians, longest = ([max(FLOOR_MS, point[column]) for point in points] for column in (1, 2))
        axes.vlines(times, medians, longest, color=colour, lw=1, alpha=0.5)
        axes.plot(times, longest, ".", color=colour, ms=4)
        axes.set_ylabel("ms")
    for axes in panels[1:]:
        panels[0].update_datalim(axes.dataLim.get_points())
    _milliseconds(panels[0])
    panels[-1].set(xlabel="seconds into the run", xlim=(0, None))
    return _svg(figure)


def attainment_by_rate(series: Series) -> str:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots()
    for colour, runs in series:
        ordered = sorted(runs, key=rate_of)
        shares = [100 * (run.attainment or 0) for run in ordered]
        axes.plot([rate_of(run) for run in ordered], shares, "o-", color=colour, lw=1.4, ms=5)
    axes.axhline(100 * REQUIRED_ATTAINMENT, color="#555555", ls="--", lw=1)
    axes.set(xlabel="requests/s offered", ylabel="% of requests on target", ylim=(-3, 104))
    axes.set_xlim(0, 1.1 * axes.dataLim.intervalx[1] or 1)
    return _svg(figure)
