"""Findings for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from pdctl.doctor.facts import Facts
from pdctl.doctor.finding import Finding
from pdctl.doctor.story import read_story

Styled = tuple[str, str | None]
_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}
_WIDTH, _LABEL = 80, 12


def wrapped(text: str, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def finding_lines(finding: Finding) -> Iterator[Styled]:
    for line in wrapped(f"{finding.severity}: {finding.summary} [{finding.id}]", rest="  "):
        yield line, _STYLES[finding.severity]
    advice = finding.fix.splitlines()[: -len(finding.commands) or None]
    parts = {
        "evidence": finding.evidence.splitlines(),
        "cause": [finding.cause],
        "led to": [textwrap.shorten(text, 130, placeholder="...") for text in finding.consequences[:3]],
        "fix": advice,
    }
    for label, paragraphs in parts.items():
        for number, text in enumerate(paragraphs):
            first = ("" if number else f"  {label}:").ljust(_LABEL)
            yield from ((line, None) for line in wrapped(text, first, " " * _LABEL))
    # Never wrapped, so that they can be pasted.
    yield from ((f"    {command}", "bold") for command in finding.commands)
    yield "", None


def verdict(findings: Sequence[Finding], facts: Facts, *, pasted: bool) -> str:
    errors, warnings = (sum(each.severity == level for each in findings) for level in ("error", "warning"))
    counts = (
        f"{errors or 'No'} error{'s' * (errors != 1)}, {warnings or 'no'} warning{'s' * (warnings != 1)}."
    )
    if errors:
        return counts
    if pasted and read_story(facts.lines).served >= 0:
        return f"{counts} The log shows a server that worked."
    if pasted:
        return f"{counts} The text does not show whether a server worked."
    if facts.installation and facts.installation.extension_loads:
        return f"{counts} vLLM {facts.vllm} ({facts.platform}) loads its native ops."
    return f"{counts} The deeper probes were not run."
