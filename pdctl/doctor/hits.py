"""The rules that fired: consequences folded under their causes, and the root cause first."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pdctl.doctor.catalog import KINDS, Rule, Shape, find_rule
from pdctl.doctor.finding import Severity
from pdctl.doctor.log_timeline import Timeline
from pdctl.doctor.origin import Origin, origin_of
from pdctl.doctor.patterns import search
from pdctl.doctor.tracebacks import LoggedError

_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(eq=False)
class Hit:
    rule: Rule
    severity: Severity
    evidence: list[str]
    values: dict[str, str] = field(default_factory=dict)
    timeline: Timeline | None = None  # None if it rests on other facts than a log
    position: int = -1  # of its line
    consequences: list[str] = field(default_factory=list)
    leads: bool = False  # it is known to have come first, whatever its kind
    is_harmless: bool = False  # the log shows that the server worked in spite of it
    reason: str = ""  # what a library stated after its line, and the rule does not know
    heading: Rule | None = None  # that of the message which only announced it
    about_peer: str = ""  # what is known of the other side of a transfer

    @property
    def is_logged_error(self) -> bool:
        return self.severity == "error" and self.timeline is not None

    @property
    def error(self) -> LoggedError | None:
        return self.timeline.tracebacks.error_at(self.position) if self.timeline else None

    @property
    def origin(self) -> Origin:
        return origin_of(self.error) if self.error else Origin()

    @property
    def is_from_start(self) -> bool:
        return self.timeline is not None and (
            self.timeline.came_up_after(self.position) or self.origin.is_import
        )

    @property
    def shapes(self) -> set[Shape]:
        error, origin = self.error, self.origin
        if error is None:
            return set()
        tests: dict[Shape, bool] = {
            "foreign": origin.is_foreign,
            "importing": origin.is_import and origin.package is not None,
            "reason": error.is_reason,
            "explained": error.is_explained,
            "slip": error.is_slip and origin.package is not None,
        }
        return {shape for shape, holds in tests.items() if holds}

    def excuse(self, *, is_harmless: bool) -> None:
        """An error that did not stop the server is a warning, or a note if the server worked."""
        self.is_harmless, self.severity = is_harmless, "info" if is_harmless else "warning"

    def absorb(self, effect: "Hit") -> None:
        """A cause is as grave as the worst that it led to."""
        # A remark on a setting bears the cause out, and did not follow from it.
        is_remark = effect.timeline is None and effect.rule.severity != "error"
        (self.evidence if is_remark else self.consequences).extend([*effect.evidence, *effect.consequences])
        self.values = {**effect.values, **self.values}
        self.leads |= effect.leads
        if effect.rule.heading and not self.heading:
            self.heading = effect.rule
        if self.timeline is None:
            self.timeline, self.position = effect.timeline, effect.position
        if self.rule.severity == "error" or self.rule.leads_to:
            self.severity = gravest(self.severity, effect.severity)
            self.is_harmless &= self.severity == "info"


def seen(rule_id: str, evidence: str, values: Mapping[str, str] = {}, *, certain: bool = True) -> Hit:
    """What a check found. An error that is not certain is a warning, until the log bears it out."""
    rule = find_rule(rule_id)
    severity = "warning" if rule.severity == "error" and not certain else rule.severity
    return Hit(rule, severity, [evidence], dict(values))


def gravest(*severities: Severity) -> Severity:
    return min(severities, key=_SEVERITIES.index)


def fold(hits: list[Hit]) -> list[Hit]:
    effects = {hit: [other for other in hits if _explains(hit, other)] for hit in hits}
    explained = {effect for listed in effects.values() for effect in listed}
    roots = [hit for hit in hits if hit not in explained]
    for root in roots:
        for effect in _descendants(root, effects):
            root.absorb(effect)
    roots = sorted(_chain(roots), key=order)
    for hit in [hit for hit in roots if hit.rule.kind in ("wrapper", "consequence")]:
        first = next(root for root in roots if root.timeline is hit.timeline)
        if first is not hit and first.is_logged_error:
            first.consequences += hit.evidence
            roots.remove(hit)
    return roots


def order(hit: Hit) -> tuple[int, bool, bool, int, int]:
    in_log = hit.timeline is not None and hit.rule.kind != "consequence"
    return (
        _SEVERITIES.index(hit.severity),
        not hit.leads,
        not in_log,
        KINDS.index(hit.rule.kind),
        hit.position,
    )


def _explains(cause: Hit, effect: Hit) -> bool:
    """A harmless message accounts only for another reading of the same line."""
    if effect.rule.id not in cause.rule.explains:
        return _is_reason_for(cause, effect)
    if cause.rule.blames_vllm and effect.origin.is_foreign:
        return False
    return cause.rule.severity == "error" or cause.position == effect.position


def _is_reason_for(cause: Hit, effect: Hit) -> bool:
    timeline = cause.timeline
    if not (effect.rule.heading and cause.rule.is_specific and timeline and timeline is effect.timeline):
        return False
    is_as_grave = cause.severity == gravest(cause.severity, effect.severity)
    return is_as_grave and timeline.tracebacks.is_inside(cause.position, effect.position)


def _descendants(hit: Hit, effects: Mapping[Hit, list[Hit]]) -> list[Hit]:
    return [each for effect in effects[hit] for each in (effect, *_descendants(effect, effects))]


def _chain(roots: list[Hit]) -> list[Hit]:
    """Put each error under the earlier notice that it follows from, the last link first."""
    for link in sorted((hit for hit in roots if hit.rule.leads_to), key=lambda hit: -hit.position):
        effects = [hit for hit in roots if _led_to(link, hit)]
        for effect in effects:
            link.absorb(effect)
        is_idle = not effects and link.rule.severity == "error" and link.severity != "error"
        roots = [hit for hit in roots if hit not in effects and not (is_idle and hit is link)]
    return roots


def _led_to(link: Hit, effect: Hit) -> bool:
    timeline = link.timeline
    if not timeline or effect.timeline is not timeline or effect.severity != "error":
        return False
    if not timeline.is_same_run(link.position, effect.position):
        return False
    # Where a rule knows the error, the file that raised it adds nothing.
    error = effect.error if effect.rule.is_fallback else None
    texts = [f"[{effect.rule.id}]", *effect.evidence, *map(str, error.frames[:1] if error else ())]
    return any(search(pattern, text) for pattern in link.rule.leads_to for text in texts)
