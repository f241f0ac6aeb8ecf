"""Judge the facts, test each suspicion with its probe, and judge again with what the probes showed."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from pdctl.doctor.catalog import find_rule
from pdctl.doctor.facts import Facts
from pdctl.doctor.finding import Finding
from pdctl.doctor.judge import judge
from pdctl.doctor.patterns import search
from pdctl.doctor.probes import KINDS, Output, Probe, Result, split_outputs
from pdctl.masking import mask_text
from pdctl.text import printable

Runner = Callable[[Probe, Finding, Facts], Output | None]  # None where it can't be run

_RULED_OUT = "Nothing to do about this: a probe has ruled it out."


def diagnose(facts: Facts, run: Runner | None = None) -> list[Finding]:
    """With `run`, the facts are this machine's. Without it, only pasted outputs count, and nothing is run."""
    lines, pasted = (facts.lines, {}) if run else split_outputs(facts.lines)
    outputs: dict[Probe, Output | None] = dict(pasted)
    dropped: dict[str, Finding] = {}
    while True:
        # An error that a probe brings out often names the cause that the log only hints at.
        errors = [
            replace(line, log=f"the probe `{probe}`")
            for probe, output in outputs.items()
            if output and KINDS[probe.kind].shows_error and probe.read(output)[0] == "confirmed"
            for line in output.lines
        ]
        known = replace(facts, lines=(*lines, *errors), ruled_out=frozenset(dropped))
        findings = _tested(judge(known), outputs)
        refuted = {each.id: each for each in findings if each.status == "dropped" and each.id not in dropped}
        waiting = [
            (probe, each) for each in findings if (probe := _open_probe(each)) and probe not in outputs
        ]
        if refuted:
            dropped |= refuted  # what they had explained now comes to light
        elif run and waiting:
            outputs[waiting[0][0]] = run(*waiting[0], facts)
        else:
            break
    findings = _with_measurements(findings, facts) if run else findings
    notes = (replace(each, severity="info", fix=_RULED_OUT, commands=()) for each in dropped.values())
    return [*_with_command(findings, facts, outputs), *notes]


def _open_probe(finding: Finding) -> Probe | None:
    is_open = finding.status == "suspected" and finding.severity != "info"
    return Probe.named(finding.probe) if is_open else None


def _tested(findings: list[Finding], outputs: Mapping[Probe, Output | None]) -> list[Finding]:
    failures = {
        probe: out for probe, out in outputs.items() if out and out.status and KINDS[probe.kind].shows_error
    }
    # Whichever probe brings a rule's own message out again has confirmed that rule.
    repeats = {
        finding.id: (probe, line.text)
        for finding in findings
        for probe, output in failures.items()
        for line in output.lines
        if finding.severity != "info" and any(search(each, line.text) for each in find_rule(finding.id).match)
    }

    def result(finding: Finding, own: Probe | None) -> Result:
        if finding.id in repeats:
            return "confirmed", "the probe `{}` gives {}".format(*repeats[finding.id])
        if not (own and (output := outputs.get(own))) or finding.severity == "info":
            return "suspected", ""
        others = [rule_id for rule_id, (probe, _) in repeats.items() if probe == own]
        status, shown = own.read(output)
        if status == "confirmed" and any(find_rule(rule_id).kind == "cause" for rule_id in others):
            return "suspected", "its probe fails for another reason"
        return status, shown

    tested: list[Finding] = []
    for finding in findings:
        status, shown = result(finding, own := Probe.named(finding.probe))
        shown = printable(mask_text(shown))[:400]
        # A cause that only a probe's output shows is still the cause of the death in the log.
        if not (repeats and tested and find_rule(finding.id).kind in ("wrapper", "consequence")):
            tested.append(replace(finding, probe=str(own or ""), status=status, probe_result=shown))
    return tested


def _with_measurements(findings: list[Finding], facts: Facts) -> list[Finding]:
    """An error that doctor's own checks have just found here, without any engine's log, needs no probe."""
    own = replace(facts, lines=tuple(line for line in facts.lines if not line.log))
    found = {
        each.id for each in judge(own) if each.severity == "error" and not find_rule(each.id).is_fallback
    }
    return [
        replace(each, status="confirmed", probe_result="found on this machine just now")
        if each.id in found and each.status == "suspected"
        else each
        for each in findings
    ]


def _with_command(
    findings: list[Finding], facts: Facts, outputs: Mapping[Probe, Output | None]
) -> list[Finding]:
    """Doctor asks for one command: that of the first of the gravest findings, until one is confirmed."""
    python = facts.installation.python if facts.installation else "python"
    for at, finding in enumerate(findings):
        if finding.status == "confirmed" or finding.severity != findings[0].severity:
            break
        # One that ran well and settled nothing would only give the same again.
        if (probe := _open_probe(finding)) and not ((output := outputs.get(probe)) and output.status == 0):
            asking = replace(finding, probe_command=printable(probe.for_shell(python)))
            return [*findings[:at], asking, *findings[at + 1 :]]
    return findings
