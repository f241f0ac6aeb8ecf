"""A log's innermost real error, where no rule knows it. Doctor shows it, and does not guess at its cause."""

from collections.abc import Iterable, Sequence

from pdctl.doctor.catalog import Rule, all_rules, find_rule
from pdctl.doctor.hits import Hit
from pdctl.doctor.log_timeline import Timeline
from pdctl.doctor.matching import GOT_PAST, Matcher, excerpt_at
from pdctl.doctor.patterns import named_values, search
from pdctl.doctor.tracebacks import LoggedError

_FRAMES = 3
_LOOK_UPS = ("KeyError", "StopIteration", "_queue.Empty", "queue.Empty")
_LAST_WORDS = 5  # lines before a report of a death


def unknown_error(timeline: Timeline, hits: Sequence[Hit], matcher: Matcher) -> Hit | None:
    named = [hit for hit in hits if hit.is_logged_error]
    causes = [hit for hit in named if hit.rule.kind == "cause"]
    errors = _unexplained(timeline, hits, matcher)
    if causes:
        first = min(hit.position for hit in causes)
        errors = [error for error in errors if _was_fatal_before(timeline, error, first)]
    elif not errors and all(hit.rule.kind == "consequence" for hit in named):
        errors = _complaints(timeline, hits, matcher, has_died=bool(named))
    if not errors:
        return None
    if all(timeline.refused_request(error.position) for error in errors):
        words = [*map(excerpt_at, errors[0].words.values())]
        return Hit(find_rule("request-rejected"), "info", words, {}, timeline, errors[0].position)
    errors = [error for error in errors if not timeline.refused_request(error.position)]
    fatal = [error for error in errors if not _was_survived(timeline, error.position)]
    headings = [hit.position for hit in named if hit.rule.heading]
    hit = _presented(timeline, _innermost(timeline, fatal or errors, headings))
    hit.leads = bool(causes)
    if not fatal:
        # In an excerpt with no start, an exception before an answer may have failed a request.
        is_early = hit.is_from_start or not (hit.error and hit.error.frames)
        hit.excuse(is_harmless=is_early and timeline.worked_after(hit.position))
        hit.evidence += [] if hit.is_harmless else [GOT_PAST]
    return hit


def _innermost(timeline: Timeline, errors: Sequence[LoggedError], headings: Sequence[int]) -> LoggedError:
    """A reason stands before the exception that reports it, or is a part of its message."""
    inside = timeline.tracebacks.is_inside
    # What a failed child printed first may be a mere notice, before its traceback.
    sure = [
        error for error in errors if not error.is_quoted or any(inside(error.position, h) for h in headings)
    ]
    first = next(
        (error for error in sure[:2] if error.is_reason and not error.is_quoted), (sure or errors)[0]
    )
    # Code catches a failed look-up in order to say what it means.
    meanings = (error for error in errors if error.position in first.chain and error.is_explained)
    return next(meanings, first) if first.message.startswith(_LOOK_UPS) else first


def _presented(timeline: Timeline, error: LoggedError) -> Hit:
    is_bare = error.message == "AssertionError" and error.statement
    words = [*error.words.values(), *([error.statement] if is_bare else [])]
    evidence = [*map(excerpt_at, words), *(f"at {frame}" for frame in error.frames[:_FRAMES])]
    rule, values = _by_its_words(excerpt_at(error.message))
    hit = Hit(rule, "error", evidence, values, timeline, error.position)
    hit.consequences = [excerpt_at(timeline.lines[at].text) for at in error.chain if at > error.position]
    return hit


def _by_its_words(message: str) -> tuple[Rule, dict[str, str]]:
    for rule in all_rules():
        for pattern in rule.mentions:
            if match := search(pattern, message):
                return rule, named_values(pattern, match)
    return find_rule("unknown-error"), {}


def _lines(rules: Iterable[Rule], matcher: Matcher) -> set[int]:
    return {position for rule in rules for position in matcher.lines_of(rule)}


def _rules(hits: Sequence[Hit]) -> list[Rule]:
    """Those that fired, and those for messages that never say anything of their own."""
    return [*(hit.rule for hit in hits), *(rule for rule in all_rules() if rule.kind == "consequence")]


def _unexplained(timeline: Timeline, hits: Sequence[Hit], matcher: Matcher) -> list[LoggedError]:
    """A rule for one exception of a chain speaks for the chain, unless it is for a wrapper or a heading."""
    tracebacks, rules = timeline.tracebacks, _rules(hits)
    wrappers = _lines((rule for rule in rules if rule.kind in ("wrapper", "consequence")), matcher)
    headings = _lines((rule for rule in rules if rule.heading), matcher)
    explained = _lines((rule for rule in rules if rule.is_specific), matcher)
    explained |= {error.position for at in explained if (error := tracebacks.error_at(at))}
    said = [hit.position for hit in hits if hit.rule.is_specific and hit.is_logged_error]
    return [
        error
        for position, error in tracebacks.errors.items()
        if wrappers.isdisjoint(error.words)
        and (error.is_reason or headings.isdisjoint(error.words))
        and explained.isdisjoint([*error.chain, *error.words])
        and not (error.is_reason and any(at < position and tracebacks.is_inside(position, at) for at in said))
        and not timeline.is_aftermath(position)
    ]


def _complaints(
    timeline: Timeline, hits: Sequence[Hit], matcher: Matcher, *, has_died: bool
) -> list[LoggedError]:
    """Without an exception: a line that reports a failure, or a traceback that ends before its error."""
    known = _lines(_rules(hits), matcher)
    since = max(timeline.last_ready, timeline.last_work)
    death = min(timeline.deaths, default=-1)
    positions = [at for at in timeline.tracebacks.complaints if not has_died or 0 < death - at <= _LAST_WORDS]
    if timeline.tracebacks.cut_short >= 0 and not hits:
        positions.append(timeline.tracebacks.cut_short)
    return [
        LoggedError({position: timeline.lines[position].text})
        for position in positions
        if position > since and position not in known and not timeline.is_aftermath(position)
    ]


def _was_fatal_before(timeline: Timeline, error: LoggedError, known: int) -> bool:
    """Whether the engine had already died of this when the known error was raised."""
    position, inside = error.position, timeline.tracebacks.is_inside
    deaths = (death for death in timeline.deaths if position < death < known or inside(position, death))
    return bool(error.frames) and position < known and next(deaths, None) is not None


def _was_survived(timeline: Timeline, position: int) -> bool:
    """An error before the server came up did no harm. One after it failed a request."""
    return timeline.got_past(position) or (
        timeline.outlived(position) and timeline.phases[position] != "serving"
    )
