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
    is_bounded = estimate.high < 100 * estimate.value
    span = f"{number(estimate.low)}–{number(estimate.high)}" if is_bounded else "too few rounds"
    return f"{number(estimate.value)}{unit} ({span})"
