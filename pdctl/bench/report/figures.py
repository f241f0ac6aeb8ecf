"""Numbers as the reports show them."""

from pdctl.bench.result import Estimate

MISSING = "-"


def number(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return MISSING
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 or not value else 3}f}"


def percent(share: float | None) -> str:
    """Rounded down, so that a run that missed 90% or 100% never shows it."""
    return MISSING if share is None else f"{int(share * 100 + 1e-9)}%"


def duration(ms: float) -> str:
    return f"{number(ms / 1000)} s" if ms >= 1000 else f"{number(ms)} ms"


def interval(estimate: Estimate, unit: str = "") -> str:
    """An end that is a hundred times off says nothing."""
    low = number(estimate.low) if 100 * estimate.low > estimate.value else ""
    high = number(estimate.high) if estimate.high < 100 * estimate.value else ""
    span = (
        f"{low}–{high}"
        if low and high
        else f"over {low}"
        if low
        else f"under {high}"
        if high
        else "unbounded"
    )
    return f"{number(estimate.value)}{unit} ({span})"
