"""Apply the rules to facts, and put what fired into words."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pdctl.doctor.catalog import find_rule
from pdctl.doctor.checks import CHECKS
from pdctl.doctor.facts import Facts, recording_failure
from pdctl.doctor.finding import Finding
from pdctl.doctor.hits import Hit, fold, gravest, order
from pdctl.doctor.level_zero import name_codes
from pdctl.doctor.live.source import raising_source
from pdctl.doctor.matching import Matcher
from pdctl.doctor.sides import line_up
from pdctl.doctor.unknown_error import unknown_error
from pdctl.doctor.wording import blame, common_values, error_values, fill, fill_commands, fill_fix
from pdctl.masking import mask_text
from pdctl.text import printable

_NO_FIX = "Nothing to do: the log shows that requests were served in spite of it."
_IF_SLOW = " If they were slow, see `pdctl doctor --explain {}`."


def judge(facts: Facts) -> list[Finding]:
    matcher = Matcher(facts)
    hits = [hit for timeline in facts.timelines for hit in matcher.hits(timeline)]
    hits += _checked(facts, matcher, hits)
    for timeline in facts.timelines:
        own = [hit for hit in hits if hit.timeline is timeline]
        hits += filter(None, [unknown_error(timeline, own, matcher)])
    if not any(hit.is_logged_error for hit in hits):
        _excuse_suspicions(facts, hits)
        hits += [note for timeline in facts.timelines if (note := matcher.aftermath(timeline))][:1]
    hits = _without_repeats(_of_the_present(facts, line_up(fold(hits), facts.timelines)))
    values = common_values(facts) if hits else {}
    return [_finding(_with_its_reason(_for_its_case(hit, matcher, facts)), values, facts) for hit in hits]


def _checked(facts: Facts, matcher: Matcher, matched: list[Hit]) -> list[Hit]:
    """What the checks find. One that bears out a line of a log is added to that line's hit."""
    hits, failures = [], dict(facts.failed_probes)
    found: dict[str, Hit] = {}
    for check in CHECKS:
        with recording_failure(check.__name__, failures):
            for hit in check(facts):
                found.setdefault(hit.rule.id, hit)
    for hit in (found[rule.id] for rule in matcher.rules if rule.id in found):
        if same := next((each for each in matched if each.rule is hit.rule), None):
            same.evidence, same.values = same.evidence + hit.evidence, {**hit.values, **same.values}
            same.severity = same.severity if same.is_harmless else gravest(same.severity, hit.severity)
        else:
            hits.append(hit)
    if failures:
        evidence = [f"{name}: {error[:300]}" for name, error in failures.items()]
        hits.append(Hit(find_rule("check-failed"), "warning", evidence))
    return hits


def _excuse_suspicions(facts: Facts, hits: list[Hit]) -> None:
    """Whatever pasted versions, settings and notices suggest, a server that came up is not broken by them."""
    logs = [timeline for timeline in facts.timelines if set(timeline.phases.values()) != {"unknown"}]
    if facts.deployments or not any(log.has_served for log in logs):
        return
    has_worked = all(log.has_worked for log in logs)
    for hit in hits:
        log = hit.timeline if hit.timeline in logs else None
        if has_worked and not _does_harm(hit) and (log is None or log.worked_after(hit.position)):
            hit.excuse(is_harmless=True)
        elif hit.timeline is None and hit.rule.severity == "error":
            hit.excuse(is_harmless=False)


def _does_harm(hit: Hit) -> bool:
    """Whether a server may answer and suffer from it. A failure at start that mattered would show later."""
    is_survived = hit.rule.severity == "error" and hit.is_from_start
    return hit.rule.degrades and (not is_survived or "output-garbage" in hit.rule.explains)


def _of_the_present(facts: Facts, hits: list[Hit]) -> list[Hit]:
    """In the log of an instance that is ready now, an error is history, and a note is of no interest."""
    ready = {name for name, instance in facts.instances.items() if instance["state"] == "ready"}
    past = [hit for hit in hits if hit.timeline and hit.timeline.name in ready]
    if not past:
        return hits
    for hit in past:
        hit.severity = "warning" if hit.severity == "error" else hit.severity
    kept = [hit for hit in hits if hit not in past or hit.severity != "info"]
    return sorted(kept, key=lambda hit: order(hit)[0])


def _without_repeats(hits: list[Hit]) -> list[Hit]:
    """Engines that are started alike fail alike."""
    firsts: dict[tuple[str, str], Hit] = {}
    for hit in hits:
        firsts.setdefault((hit.rule.id, hit.evidence[0] if hit.rule.is_fallback else ""), hit)
    return list(firsts.values())


def _for_its_case(hit: Hit, matcher: Matcher, facts: Facts) -> Hit:
    """With the words of the rule's first case that the facts bear out."""
    phase = hit.timeline.phases[hit.position] if hit.timeline else "unknown"
    for case in hit.rule.cases:
        if case.probe and hit.rule.id in facts.ruled_out:
            continue  # the error stands, but not this account of it
        if matcher.holds(case) and case.phase in (None, phase) and hit.shapes.issuperset(case.shape):
            matcher.cite(hit, matcher.needed_lines(case))
            return replace(hit, rule=hit.rule.worded_for(case))
    return hit


def _with_its_reason(hit: Hit) -> Hit:
    """A rule reads an error's code or heading. The library's own reason is the better guide."""
    if not hit.reason:
        return hit
    cause = f"Go by that reason first. The error above it usually means this. {hit.rule.cause}"
    summary = "A library failed, and states why: {message}"
    return replace(hit, rule=replace(hit.rule, summary=summary, cause=cause))


def _evidence(hit: Hit, facts: Facts) -> Iterator[str]:
    yield from dict.fromkeys(hit.evidence)
    if hit.timeline is None:
        return
    yield blame(hit, facts)
    if hit.error and hit.rule.is_fallback and facts.installation:
        yield from raising_source(hit.error.frames, facts.installation)
    if len(facts.timelines) > 1 and hit.timeline.name:
        yield f"in {hit.timeline.name}"


def _finding(hit: Hit, common: Mapping[str, str], facts: Facts) -> Finding:
    def shown(text: str) -> str:
        return printable(mask_text(name_codes(text)))

    rule, values = hit.rule, {**common, **hit.values, **error_values(hit)}
    if hit.origin.is_foreign:
        values |= {"right_vllm": "", "right_torch": ""}  # neither is at fault
    advice = f"{hit.about_peer} {fill_fix(rule.fix, values, facts)}".strip()
    commands = fill_commands(rule.commands, values, facts)
    if hit.is_harmless:
        advice, commands = _NO_FIX + (_IF_SLOW.format(rule.id) if rule.degrades else ""), ()
    commands = tuple(map(printable, commands))
    evidence = [line for text in _evidence(hit, facts) for line in text.splitlines()]
    consequences = dict.fromkeys(line for text in hit.consequences for line in text.splitlines())
    return Finding(
        id=rule.id,
        severity=hit.severity,
        summary=shown(fill(rule.summary, values)),
        evidence="\n".join(map(shown, evidence)),
        cause=shown(fill(rule.cause, values)),
        fix="\n".join([printable(advice), *commands]),
        commands=commands,
        family=rule.family,
        consequences=tuple(shown(line) for line in consequences if line not in evidence),
        probe="" if hit.is_harmless else fill(rule.probe, values),
    )
