"""Which rules fire on a log, and how grave each is, given what came before and after its line."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from packaging.requirements import Requirement

from pdctl.doctor import answers, log_timeline, tracebacks
from pdctl.doctor.catalog import Conditions, Rule, all_rules, find_rule
from pdctl.doctor.facts import Facts
from pdctl.doctor.hits import Hit
from pdctl.doctor.log_timeline import Timeline
from pdctl.doctor.origin import origin_of
from pdctl.doctor.pasted import report
from pdctl.doctor.patterns import PatternSet, named_values, search
from pdctl.doctor.targets import is_final, release
from pdctl.doctor.wording import wanted_torch

_EVIDENCE_LINES, _EVIDENCE_WIDTH = 3, 400
GOT_PAST = "the log goes on past this: the server went on to work, or to fail in another way"


@cache
def all_patterns() -> PatternSet:
    conditions = (each for rule in all_rules() for each in (rule, *rule.cases))
    return PatternSet(
        (
            *(pattern for rule in all_rules() for pattern in rule.match),
            *(pattern for each in conditions for pattern in (*each.needs, *each.unless)),
            *answers.WANTED,
            *log_timeline.WANTED,
            *tracebacks.WANTED,
            *report.WANTED,
        )
    )


def _known(facts: Facts) -> list[str]:
    """The settings, and the facts that can rule a cause out, as NAME=VALUE."""
    machine, torch = facts.machine, release(facts.packages.get("torch", ""))
    return [
        *(f"{name}={value}" for name, value in facts.settings.items()),
        *(f"cpu={flag}" for flag in machine.cpu_flags),
        *(f"gpu={name}" for name in machine.gpus),
        f"vllm={facts.vllm}",
        f"system={machine.system}",
        f"numa_nodes={machine.numa_nodes}",
        f"torch_fits={bool(torch) and torch == release(wanted_torch(facts))}",
    ]


class Matcher:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._known = facts, _known(facts)
        self._found: dict[str, list[int]] = defaultdict(list)
        for position, line in enumerate(facts.lines):
            for pattern in all_patterns().found_in(line.text):
                self._found[pattern].append(position)
        self.rules = [rule for rule in all_rules() if rule.id not in facts.ruled_out and self.holds(rule)]
        # A line that a note calls harmless is no evidence for any other rule.
        notes = (rule for rule in self.rules if rule.severity == "info")
        self._harmless = {position for rule in notes for position, _ in self._places(rule)}
        self._specific = {at for rule in self.rules if rule.is_specific for at in self.lines_of(rule)}

    def holds(self, conditions: Conditions) -> bool:
        facts = self._facts
        return (
            (not conditions.platforms or (facts.platform or "unknown") in conditions.platforms)
            and all(pattern in self._found for pattern in conditions.needs)
            and not any(pattern in self._found for pattern in conditions.unless)
            and all(map(self._is_installed, conditions.packages))
            and all(map(self._is_set, conditions.settings))
            and not any(map(self._is_set, conditions.ruled_out_by))
        )

    def _is_installed(self, text: str) -> bool:
        wanted = Requirement(text)
        version = self._facts.vllm if wanted.name == "vllm" else self._facts.packages.get(wanted.name, "")
        if not wanted.specifier:
            return bool(version)
        return is_final(version) and version.partition("+")[0] in wanted.specifier

    def _is_set(self, pattern: str) -> bool:
        return any(search(f"^(?:{pattern})", pair) for pair in self._known)

    def _places(self, rule: Rule) -> list[tuple[int, str]]:
        return [(position, pattern) for pattern in rule.match for position in self._found.get(pattern, ())]

    def lines_of(self, rule: Rule) -> set[int]:
        return {position for position, _ in self._places(rule)}

    def needed_lines(self, conditions: Conditions) -> list[tuple[int, str]]:
        return [(self._found[pattern][0], pattern) for pattern in conditions.needs]

    def hits(self, timeline: Timeline) -> Iterator[Hit]:
        for rule in self.rules:
            if places := [place for place in self._places(rule) if self._counts(rule, timeline, place[0])]:
                yield self._hit(rule, timeline, places)

    def _counts(self, rule: Rule, timeline: Timeline, position: int) -> bool:
        if position not in timeline.lines or timeline.is_aftermath(position):
            return False
        if rule.at_end and position != timeline.end:
            return False
        is_only_a_client = timeline.has_served and not timeline.deaths  # that went away
        if rule.kind == "consequence" and (is_only_a_client or timeline.got_past(position)):
            return False
        error = timeline.tracebacks.error_at(position)
        if error and rule.blames_vllm and origin_of(error).is_foreign:
            return False
        if position in timeline.tracebacks.code and self._is_outweighed(timeline, position):
            return False
        return rule.severity == "info" or position not in self._harmless

    def _is_outweighed(self, timeline: Timeline, position: int) -> bool:
        """A frame says less than its exception's words, and nothing if it only led to the fault."""
        error, depth = timeline.tracebacks.code[position]
        return (
            error.is_explained or not self._specific.isdisjoint(error.words) or depth > origin_of(error).depth
        )

    def _hit(self, rule: Rule, timeline: Timeline, places: list[tuple[int, str]]) -> Hit:
        lines = timeline.lines
        places = [place for place in places if not timeline.got_past(place[0])] or places
        # An error says more than a warning, and both say more than the `raise` statement in a traceback.
        places.sort(key=lambda at: (lines[at[0]].text.startswith("raise "), lines[at[0]].quiet, at))
        first, last = places[0][0], max(position for position, _ in places)
        hit = Hit(rule, rule.severity, [], {}, timeline, first)
        self.cite(hit, [*places, *self.needed_lines(rule)])
        if first in timeline.tracebacks.code:
            hit.evidence.insert(0, excerpt_at(timeline.tracebacks.code[first][0].message))
        if rule.is_specific and hit.error and (reason := timeline.tracebacks.reason_after(first)):
            hit.evidence.append(excerpt_at(reason.message))
            is_news = not hit.error.is_reason and reason.position not in self._specific
            hit.reason = reason.message if is_news else ""
        if rule.leads_to and rule.severity == "error":
            hit.severity = "warning"  # until an error follows from it
        elif rule.survivable and timeline.outlived(last):
            hit.excuse(is_harmless=not timeline.garbage)
        elif rule.severity == "error":
            is_warning = lines[first].quiet and (timeline.outlived(last) or not rule.fatal_warning)
            if is_warning or (timeline.came_up_after(last) and timeline.outlived(last)):
                hit.excuse(is_harmless=timeline.worked_after(last) and not rule.degrades)
            elif timeline.got_past(last) and not (rule.degrades and timeline.is_same_run(last, timeline.end)):
                hit.severity = "warning"
                hit.evidence.append(GOT_PAST)
        return hit

    def cite(self, hit: Hit, places: list[tuple[int, str]]) -> None:
        """Add the first line of each pattern to the evidence, and take its named groups."""
        cited: dict[str, str] = {}
        for position, pattern in places:
            text = self._facts.lines[position].text
            if pattern in cited or (cited and text.startswith("raise ")):
                continue
            if match := search(pattern, text):
                hit.values = named_values(pattern, match) | hit.values
                cited[pattern] = excerpt_at(text, match.start())
        hit.evidence += list(dict.fromkeys(cited.values()))[:_EVIDENCE_LINES]

    def aftermath(self, timeline: Timeline) -> Hit | None:
        """A note on the first error that was passed over because the work was done."""
        failures = {*timeline.tracebacks.errors, *timeline.tracebacks.complaints}
        failures |= {at for rule in self.rules if rule.severity == "error" for at in self.lines_of(rule)}
        for position in sorted(failures & timeline.lines.keys()):
            line = timeline.lines[position]
            if timeline.is_aftermath(position) and not line.quiet and line.text != "KeyboardInterrupt":
                return Hit(
                    find_rule("shutdown-noise"), "info", [excerpt_at(line.text)], {}, timeline, position
                )
        return None


def excerpt_at(text: str, start: int = 0) -> str:
    start = 0 if start < _EVIDENCE_WIDTH // 2 else start - 60
    end = start + _EVIDENCE_WIDTH
    return ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")
