"""`pdctl doctor --slow`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pdctl.cli.output import note, print_json, require_linux, say
from pdctl.doctor.printing import Styled, wrapped
from pdctl.runtime import client

_PATIENCE_SECONDS = 300


def examine(name: str | None, *, as_json: bool) -> None:
    require_linux("doctor --slow")
    record = client.find_running(name)
    note(f"Watching {record.name} for a few seconds...")
    report = client.converse(record, "slow", timeout=_PATIENCE_SECONDS)["slow"]
    if as_json:
        return print_json(report)
    for line, style in report_lines(report):
        say(line, style)


def report_lines(report: dict[str, Any]) -> Iterator[Styled]:
    source = (
        "its clients' requests" if report["source"] == "traffic" else "pdctl's own requests, as it was idle"
    )
    yield from _paragraph(f"{report['name']}, over {report['seconds']:.0f} s of {source}:")
    for name, work in report["work"].items():
        counts = ((work[f"{kind}_tokens"], kind) for kind in ("prompt", "answer"))
        done = " and ".join(f"{number:,} {kind}" for number, kind in counts if number)
        yield (
            f"  {name}: {done} tokens in {work['seconds']:.1f} s, forecast {work['forecast_seconds']:.1f} s",
            None,
        )
    if report["work"]:
        yield from _paragraph(f"The forecast is {report['basis']}.")
    yield "", None
    for number, cause in enumerate(report["causes"], 1):
        yield f"{number}. {cause['summary']} [{cause['id']}]", "yellow"
        request = f"{report['prompt_tokens']:,} + {report['answer_tokens']:,} tokens"
        cost = f"a request of {request} takes about {cause['slowdown']:.1f} times as long"
        for label, text in (("cost", cost), ("evidence", cause["evidence"]), ("fix", cause["fix"])):
            yield from _paragraph(text, f"  {label}:".ljust(12), " " * 12)
        yield "", None
    subjects = defaultdict(list)
    for subject, reason in report["not_checked"].items():
        subjects[reason].append(subject)
    if subjects:
        yield "Not checked:", None
        for reason, names in subjects.items():
            yield from _paragraph(f"{', '.join(names)}: {reason}", "  ", "    ")
        yield "", None
    yield from ((line, "bold") for line in wrapped(_verdict(report)))


def _paragraph(text: str, first: str = "", rest: str = "") -> Iterator[Styled]:
    return ((line, None) for line in wrapped(text, first, rest, is_advice=True))


def _verdict(report: dict[str, Any]) -> str:
    opening = (
        "Nothing is wrong. " if report["is_healthy"] else "" if report["causes"] else "No cause was found. "
    )
    slowdown, left = report["slowdown"], report["unexplained"]
    if slowdown is None:
        return f"{opening}The engines' speed could not be compared with a forecast."
    text = f"{opening}The engines took {slowdown:.1f} times the forecast's time"
    if slowdown < 1 / report["tolerance"]:
        return f"{opening}The engines were {1 / slowdown:.1f} times as fast as forecast."
    if slowdown <= report["tolerance"]:
        return f"{text}, which is within its error."
    if left <= report["tolerance"]:
        return f"{text}. The causes leave a factor of {left:.1f} unexplained, which is within its error."
    return f"{text}, and a factor of {left:.1f} stays unexplained. Try `pdctl doctor` too."
