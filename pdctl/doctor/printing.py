"""Findings for a terminal."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from pdctl.doctor.facts import Facts
from pdctl.doctor.finding import Finding

Styled = tuple[str, str | None]
_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}
_RESULTS = {"confirmed": "Confirmed", "dropped": "Ruled out", "suspected": "Not settled"}
_ASK = "Run this where vLLM runs, and give doctor its output with the log:"
_WIDTH, _LABEL = 80, 12
_QUOTED_PATH = re.compile(r"""(?<!\w)(?:'[~.]?/[^']*'|`[^`]*/[^`]*`)""")


def wrapped(text: str, first: str = "", rest: str = "", *, is_advice: bool = False) -> list[str]:
    """In advice a path stays on one line, whatever its length and its spaces, so that it can be copied."""
    if is_advice:
        text = _QUOTED_PATH.sub(lambda path: path[0].replace(" ", "\0"), text)
    wrapper = textwrap.TextWrapper(
        _WIDTH, first, rest, break_on_hyphens=False, break_long_words=not is_advice
    )
    return [line.replace("\0", " ") for line in wrapper.wrap(text)]


def finding_lines(finding: Finding) -> Iterator[Styled]:
    heading = "dropped" if finding.status == "dropped" else finding.severity
    for line in wrapped(f"{heading}: {finding.summary} [{finding.id}]", rest="  "):
        yield line, _STYLES[finding.severity]
    advice = finding.fix.splitlines()[: -len(finding.commands) or None]
    parts = {
        "evidence": finding.evidence.splitlines(),
        "cause": [finding.cause],
        "led to": [textwrap.shorten(text, 130, placeholder="...") for text in finding.consequences[:3]],
        "probe": [f"{_RESULTS[finding.status]}: {finding.probe_result}"] if finding.probe_result else [],
        "fix": advice,
    }
    if finding.status == "dropped":
        parts = {"probe": parts["probe"]}
    for label, paragraphs in parts.items():
        for number, text in enumerate(paragraphs):
            first = ("" if number else f"  {label}:").ljust(_LABEL)
            for line in wrapped(text, first, " " * _LABEL, is_advice=label == "fix"):
                yield line, None
    # Never wrapped, so that they can be pasted.
    yield from ((f"    {command}", "bold") for command in finding.commands)
    if finding.probe_command:
        yield from ((line, None) for line in wrapped(_ASK, "  to check:".ljust(_LABEL), " " * _LABEL))
        yield from ((f"    {line}", "bold") for line in finding.probe_command.splitlines())
    yield "", None


def verdict(findings: Sequence[Finding], facts: Facts, *, pasted: bool) -> str:
    errors, warnings = (sum(each.severity == level for each in findings) for level in ("error", "warning"))
    counts = (
        f"{errors or 'No'} error{'s' * (errors != 1)}, {warnings or 'no'} warning{'s' * (warnings != 1)}."
    )
    if errors:
        return counts
    if pasted:
        return f"{counts} {_course(facts, has_warnings=warnings > 0)}"
    if facts.installation and facts.installation.extension_loads:
        return f"{counts} vLLM {facts.vllm} ({facts.platform}) loads its native ops."
    return f"{counts} The deeper probes were not run, or did not end."


def _course(facts: Facts, *, has_warnings: bool) -> str:
    """How the logs end. What a server did earlier says nothing about that."""
    if any(timeline.phases[timeline.end] == "starting" for timeline in facts.timelines):
        return "The log ends while an engine is starting."
    is_stalled = any(each.is_stalled for timeline in facts.timelines for each in timeline.statistics[-1:])
    if is_stalled and has_warnings:
        return "The log ends with requests that are not being served."
    if served := [timeline for timeline in facts.timelines if timeline.last_work >= 0]:
        if all(timeline.has_worked for timeline in served):
            return "The log shows a server that answered requests, and not whether the answers were right."
        return "The log shows a server that answered some requests, and also signs of a fault."
    if any(timeline.has_served for timeline in facts.timelines):
        return "The log shows a server that started, and no request."
    return "The text does not show whether a server worked."
