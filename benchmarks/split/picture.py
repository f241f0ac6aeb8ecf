"""The README's picture: the streams' token gaps while a long prompt arrives."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.split.results import LENDING, ONE, PACED, SMALL, Results
from benchmarks.split.turns import Disturbance
from pdctl.bench.report.charts import COLOURS
from pdctl.bench.report.figures import duration

PANELS = (LENDING, PACED, SMALL, ONE)
HEADROOM = 1.5


def draw(results: Results, path: Path) -> bool:
    """Of each set-up, the round with the median longest gap. False without the split and its tuned rival."""
    shown = {
        setup: sorted(rounds, key=lambda each: each.longest_gap)[len(rounds) // 2]
        for setup in PANELS
        if (rounds := results.disturbances.get(setup))
    }
    if not {LENDING, SMALL} <= shown.keys():
        return False
    # A stall of seconds would flatten the others, so it runs off the top.
    top = HEADROOM * 1000 * max(found.longest_gap for setup, found in shown.items() if setup != ONE)
    figure = Figure(figsize=(10, 2.9), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(shown), sharex=True, sharey=True)
    for axes, colour, (setup, found) in zip(panels, COLOURS, shown.items(), strict=False):
        title = results.title(setup).replace("`", "")
        axes.set_title(f"{title}\nlongest gap {duration(1000 * found.longest_gap)}", fontsize=10)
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
