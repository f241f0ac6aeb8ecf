"""Apply the rules to facts, and put what fired into words."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property

from pdctl.doctor import story
from pdctl.doctor.catalog import Rule, all_rules, find_rule
from pdctl.doctor.checks import CHECKS
from pdctl.doctor.facts import Facts
from pdctl.doctor.finding import Finding, Severity
from pdctl.doctor.hits import Hit, fold, gravest
from pdctl.doctor.level_zero import name_codes
from pdctl.doctor.pasted import report
from pdctl.doctor.patterns import PatternSet, captures, match_start
from pdctl.doctor.wording import common_values, fill, fill_commands
from pdctl.masking import mask_text
from pdctl.text import printable

_EVIDENCE_LINES, _EVIDENCE_WIDTH = 3, 400


@cache
def all_patterns() -> PatternSet:
    of_rules = (pattern for rule in all_rules() for pattern in (*rule.match, *rule.needs, *rule.unless))
    return PatternSet((*of_rules, *story.WANTED, *report.WANTED))


def judge(facts: Facts) -> list[Finding]:
    case = _Case(facts)
    hits = [hit for rule in all_rules() if case.allows(rule) and (hit := case.apply(rule))]
    hits += case.unknown_error(hits)
    if case.story.served >= 0 and not any(hit.is_logged_error for hit in hits):
        for hit in hits:
            if hit.severity == "error":
                hit.severity = "warning"  # whatever the versions suggest, it worked
    hits = fold(hits)
    values = common_values(facts) if hits else {}
    return [_finding(hit, values) for hit in hits]


class _Case:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.story = story.read_story(facts.lines)
        self.found: dict[str, list[int]] = defaultdict(list)
        for index, line in enumerate(facts.lines):
            for pattern in all_patterns().found_in(line.text):
                self.found[pattern].append(index)

    def allows(self, rule: Rule) -> bool:
        return (
            (not rule.platforms or (self.facts.platform or "unknown") in rule.platforms)
            and all(pattern in self.found for pattern in rule.needs)
            and not any(pattern in self.found for pattern in rule.unless)
        )

    def apply(self, rule: Rule) -> Hit | None:
        hit = self._match(rule)
        seen = CHECKS[rule.id](self.facts) if rule.id in CHECKS else None
        if seen is None:
            return hit
        severity = "warning" if rule.severity == "error" and not seen.certain else rule.severity
        if hit is None:
            return Hit(rule, severity, [seen.evidence], seen.values)
        severity = gravest(severity, hit.severity)
        return Hit(
            rule, severity, [*hit.evidence, seen.evidence], {**seen.values, **hit.values}, hit.position
        )

    def _match(self, rule: Rule) -> Hit | None:
        lines = self.facts.lines
        places = [(index, pattern) for pattern in rule.match for index in self.found.get(pattern, ())]
        if rule.kind == "consequence":
            places = [place for place in places if self._ended_the_run(place[0])]
        if not places:
            return None
        # An error says more than a warning, and both say more than the `raise` statement in a traceback.
        places.sort(
            key=lambda place: (lines[place[0]].text.startswith("raise "), lines[place[0]].quiet, place)
        )
        values: dict[str, str] = {}
        evidence: dict[str, str] = {}
        for index, pattern in [*places, *((self.found[pattern][0], pattern) for pattern in rule.needs)]:
            text = lines[index].text
            if pattern not in evidence and not (evidence and text.startswith("raise ")):
                values = {**(captures(pattern, text) or {}), **values}
                evidence[pattern] = _around(text, match_start(pattern, text))
        first = places[0][0]
        severity = self._severity(rule, lines[first].quiet, max(index for index, _ in places))
        return Hit(rule, severity, list(dict.fromkeys(evidence.values()))[:_EVIDENCE_LINES], values, first)

    def _severity(self, rule: Rule, quiet: bool, last: int) -> Severity:
        went_on = self.story.served > last
        if went_on and rule.survivable:
            return "info"
        only_warned = quiet and (went_on or not rule.fatal_warning)
        started_anyway = self.story.restarted > last and not self._died
        return "warning" if rule.severity == "error" and (only_warned or started_anyway) else rule.severity

    def _ended_the_run(self, index: int) -> bool:
        """False for the noise of a client that went away, and of a server that was told to stop."""
        if self.story.served < 0:
            return True
        return not 0 <= self.story.stopped <= index and not self.story.restarted < index < self.story.served

    @cached_property
    def _died(self) -> bool:
        patterns = [pattern for rule in all_rules() if rule.kind == "consequence" for pattern in rule.match]
        return any(
            self._ended_the_run(index) for pattern in patterns for index in self.found.get(pattern, ())
        )

    def unknown_error(self, hits: list[Hit]) -> list[Hit]:
        """The first real error, unless a rule has already named a cause in the text."""
        if any(hit.is_logged_error and hit.rule.kind == "cause" for hit in hits):
            return []
        lines = self.facts.lines
        rules = [*(hit.rule for hit in hits), *(rule for rule in all_rules() if rule.kind == "consequence")]
        known = {index for rule in rules for pattern in rule.match for index in self.found.get(pattern, ())}
        errors = story.real_errors(lines, known)
        # Beside another finding or a server that went on, only an exception is news.
        vague_from = len(lines) if any(hit.is_logged_error for hit in hits) else self.story.served
        errors = [index for index in errors if index > vague_from or story.is_exception(lines[index])]
        if not errors:
            return self._cut_traceback(hits)
        fatal = [index for index in errors if not self._was_survived(index)]
        index = (fatal or errors)[0]
        files = story.raising_files(lines, index)
        evidence = [_around(lines[index].text, 0), *(f"raised in {file}" for file in files[:1])]
        rule = self._nearest_rule(story.error_words(lines, index), files)
        return [Hit(rule, "error" if fatal else "warning", evidence, {}, index)]

    def _nearest_rule(self, error: str, files: list[str]) -> Rule:
        """An unknown error's words, or where it was raised, tell which family's advice is worth trying."""
        rules = [rule for rule in all_rules() if rule.raised_in]
        clues = [(rule, rule.mentions, error[:_EVIDENCE_WIDTH]) for rule in rules]
        clues += [(rule, rule.raised_in, file) for file in files for rule in rules]
        for rule, patterns, text in clues:
            if any(captures(pattern, text) is not None for pattern in patterns):
                return rule
        return next(
            (rule for rule in rules if rule.family == self.facts.platform), find_rule("unknown-error")
        )

    def _was_survived(self, index: int) -> bool:
        if self.story.served >= 0 and story.was_ignored(self.facts.lines, index):
            return True
        return self.story.served > index and not 0 <= self.story.started < index and not self._died

    def _cut_traceback(self, hits: list[Hit]) -> list[Hit]:
        """A traceback that ends before its error still shows a failure."""
        frames = [line for line in self.facts.lines if story.is_frame(line)]
        if not frames or self.story.served >= 0 or any(hit.position is not None for hit in hits):
            return []
        return [Hit(find_rule("unknown-error"), "error", [_around(frames[-1].text, 0)], {}, 0)]


def _around(text: str, start: int) -> str:
    start = 0 if start < _EVIDENCE_WIDTH // 2 else start - 60
    end = start + _EVIDENCE_WIDTH
    return ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")


def _lines(texts: list[str]) -> list[str]:
    return list(dict.fromkeys(line for text in texts for line in text.splitlines()))


def _finding(hit: Hit, common: Mapping[str, str]) -> Finding:
    def shown(text: str) -> str:
        return printable(mask_text(name_codes(text)))

    rule, values = hit.rule, {**common, **hit.values}
    commands = tuple(map(printable, fill_commands(rule.commands, values)))
    evidence_lines = _lines(hit.evidence)
    return Finding(
        id=rule.id,
        severity=hit.severity,
        summary=shown(fill(rule.summary, values)),
        evidence="\n".join(map(shown, dict.fromkeys(hit.evidence))),
        cause=shown(fill(rule.cause, values)),
        fix="\n".join([printable(fill(rule.fix, values, quote=True)), *commands]),
        commands=commands,
        family=rule.family,
        consequences=tuple(shown(line) for line in _lines(hit.consequences) if line not in evidence_lines),
    )
