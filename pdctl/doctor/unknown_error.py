"""A log's first real error, where no rule knows it. Doctor shows it, and does not guess at its cause."""

from collections.abc import Sequence

from pdctl.doctor.catalog import KINDS, Rule, all_rules, find_rule
from pdctl.doctor.hits import Hit
from pdctl.doctor.log_timeline import Timeline
from pdctl.doctor.matching import GOT_PAST, Matcher, excerpt_at
from pdctl.doctor.patterns import search
from pdctl.doctor.tracebacks import LoggedError

_FRAMES = 3


def unknown_error(timeline: Timeline, hits: Sequence[Hit], matcher: Matcher) -> Hit | None:
    named = [hit for hit in hits if hit.is_logged_error]
    causes = [hit for hit in named if hit.rule.kind == "cause"]
    errors = _unexplained(timeline, hits, matcher)
    if causes:
        first = min(hit.position for hit in causes)
        errors = [error for error in errors if _was_fatal_before(timeline, error, first)]
    elif not errors and all(hit.rule.kind == "consequence" for hit in named):
        errors = _complaints(timeline, hits, matcher, only_logged=bool(named))
    if not errors:
        return None
    if all(timeline.refused_request(error.position) for error in errors):
        words = [*map(excerpt_at, errors[0].words)]
        return Hit(find_rule("request-rejected"), "info", words, {}, timeline, errors[0].position)
    errors = [error for error in errors if not timeline.refused_request(error.position)]
    fatal = [error for error in errors if not _was_survived(timeline, error.position)]
    error = next(
        (error for error in fatal if error.from_tool and _is_wrapped(error, fatal)), (fatal or errors)[0]
    )
    evidence = [*map(excerpt_at, error.words), *(f"at {frame}" for frame in error.frames[:_FRAMES])]
    hit = Hit(_nearest_rule(error), "error", evidence, {}, timeline, error.position, leads=bool(causes))
    hit.consequences = [
        excerpt_at(timeline.lines[later].text) for later in error.chain if later > error.position
    ]
    if not fatal:
        hit.excuse(is_harmless=timeline.worked_after(error.position))
        hit.evidence += [] if hit.is_harmless else [GOT_PAST]
    return hit


def _known_lines(hits: Sequence[Hit], matcher: Matcher, kinds: Sequence[str]) -> set[int]:
    rules = [*(hit.rule for hit in hits), *(rule for rule in all_rules() if rule.kind == "consequence")]
    return {position for rule in rules if rule.kind in kinds for position in matcher.lines_of(rule)}


def _unexplained(timeline: Timeline, hits: Sequence[Hit], matcher: Matcher) -> list[LoggedError]:
    """A rule for one exception of a chain speaks for the chain, unless it is a rule for a wrapper."""
    explained = _known_lines(hits, matcher, ("cause", "symptom"))
    wrappers = _known_lines(hits, matcher, ("wrapper", "consequence"))
    return [
        error
        for position, error in timeline.tracebacks.errors.items()
        if position not in wrappers
        and explained.isdisjoint(error.chain)
        and not timeline.is_aftermath(position)
    ]


def _complaints(
    timeline: Timeline, hits: Sequence[Hit], matcher: Matcher, *, only_logged: bool
) -> list[LoggedError]:
    """Without an exception: a line that reports a failure, or a traceback that ends before its error."""
    known = _known_lines(hits, matcher, KINDS)
    since = max(timeline.last_ready, timeline.last_work)
    positions = [] if only_logged else list(timeline.tracebacks.complaints)
    if timeline.tracebacks.cut_short >= 0 and not hits:
        positions.append(timeline.tracebacks.cut_short)
    return [
        LoggedError(position, [timeline.lines[position].text])
        for position in positions
        if position > since and position not in known and not timeline.is_aftermath(position)
    ]


def _was_fatal_before(timeline: Timeline, error: LoggedError, known: int) -> bool:
    """Whether the engine had already died of this when the known error was raised."""
    return bool(error.frames) and any(error.position < death < known for death in timeline.deaths)


def _is_wrapped(error: LoggedError, errors: Sequence[LoggedError]) -> bool:
    """A tool's output stands before the exception that reports it, or is a part of its message."""
    return sum(other.position < error.position for other in errors) <= 1


def _was_survived(timeline: Timeline, position: int) -> bool:
    """An error before the server came up did no harm. One after it failed a request."""
    return timeline.got_past(position) or (
        timeline.outlived(position) and timeline.phases[position] != "serving"
    )


def _nearest_rule(error: LoggedError) -> Rule:
    """The error's own words, or the file that raised it, may tell what it is about."""
    words = excerpt_at(" ".join(error.words))
    clues = [(rule, rule.mentions, words) for rule in all_rules()]
    clues += [(rule, rule.raised_in, frame.file) for frame in error.frames[:1] for rule in all_rules()]
    for rule, patterns, text in clues:
        if any(search(pattern, text) for pattern in patterns):
            return rule
    return find_rule("unknown-error")
