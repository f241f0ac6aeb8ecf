"""What one run's figures mean, for someone who does not know TTFT from ITL."""

from pdctl.bench.report.figures import duration, number, percent
from pdctl.bench.result import Report, Run

READING_SPEED = 5  # tokens a second: about 240 words a minute


def conclusion_of(report: Report) -> str:
    """The last thing that a report says."""
    return _meaning(report.runs[0]) if report.kind == "run" else report.verdict


def _meaning(run: Run) -> str:
    if (first_token := run.ms("median", "ttft")) is None:
        return ""
    if run.request_rate != "inf":
        load = f"At {run.request_rate:.3g} requests a second"
    else:
        load = f"With {min(run.max_concurrency or 10**15, run.completed + run.failed):,} at a time"
    sentence = f"{load}, a typical answer began after {duration(first_token)}"
    if token_time := run.ms("median", "tpot"):
        speed = 1000 / token_time
        pace = "faster" if speed > READING_SPEED else "no faster"
        sentence += f" and then came at {number(speed)} tokens a second, which is {pace} than people read"
    if pause := run.ms("max", "itl"):
        sentence += f"; the longest pause within an answer was {duration(pause)}"
    if run.failed:
        sentence += f"; {run.failed:,} of {run.completed + run.failed:,} requests failed"
    if run.attainment is not None:
        sentence += f"; {percent(run.attainment)} of requests met your targets"
    return f"{sentence}."
