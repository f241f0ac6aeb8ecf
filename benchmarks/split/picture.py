"""The README's picture: the streams' token gaps while a long prompt arrives."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.split.results import LARGE, MATCHED, SPLIT, Results
from benchmarks.split.turns import Disturbance
from pdctl.bench.report.charts import COLOURS
from pdctl.bench.report.figures import duration

PANELS = (SPLIT, MATCHED, LARGE)
HEADROOM = 1.1


def draw(results: Results, path: Path) -> bool:
    """Of each set-up, the round with the median first token. False unless all have had a turn."""
    shown = {
        setup: sorted(rounds, key=lambda each: each.first_token)[len(rounds) // 2]
        for setup in PANELS
        if (rounds := results.disturbances.get(setup))
    }
    if len(shown) < len(PANELS):
        return False
    top = HEADROOM * 1000 * max(found.longest_gap for found in shown.values())
    figure = Figure(figsize=(10, 2.9), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(shown), sharex=True, sharey=True)
    for axes, colour, (setup, found) in zip(panels, COLOURS, shown.items(), strict=False):
        figures = (
            f"p95 gap {duration(1000 * found.p95_gap)}, prompt read in {duration(1000 * found.first_token)}"
        )
        axes.set_title(f"{results.title(setup)}\n{figures}", fontsize=10)
        _panel(axes, found, colour)
    panels[0].set(ylabel="gap between tokens, ms", ylim=(0, top))
    figure.supxlabel("seconds since a long prompt arrived; shaded until its first token", fontsize=10)
    figure.savefig(path, format="png", metadata={"Software": None})
    return True


def _panel(axes: Axes, found: Disturbance, colour: str) -> None:
    """Each gap is a bar as wide as it lasted."""
    starts, lengths = zip(*((start, end - start) for start, end in found.gaps), strict=True)
    axes.axvspan(0, found.first_token, color="#e4e4e4", lw=0)
    heights = [1000 * length for length in lengths]
    axes.bar(starts, heights, lengths, align="edge", color=colour, lw=0, antialiased=False)
    axes.spines[["top", "right"]].set_visible(False)
