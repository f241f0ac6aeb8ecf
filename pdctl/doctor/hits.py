"""The rules that fired: consequences folded under their causes, and the root cause first."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pdctl.doctor.catalog import Rule
from pdctl.doctor.finding import Severity

_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
_KINDS = ("cause", "symptom", "consequence")


@dataclass
class Hit:
    rule: Rule
    severity: Severity
    evidence: list[str]
    values: Mapping[str, str]
    position: int | None = None  # of its line; None if it rests on other facts alone
    consequences: list[str] = field(default_factory=list)

    @property
    def is_logged_error(self) -> bool:
        return self.severity == "error" and self.position is not None


def gravest(*severities: Severity) -> Severity:
    return min(severities, key=_SEVERITIES.index)


def fold(hits: list[Hit]) -> list[Hit]:
    effects = {hit.rule.id: [other for other in hits if _accounts_for(hit, other)] for hit in hits}
    explained = {effect.rule.id for listed in effects.values() for effect in listed}
    roots = [hit for hit in hits if hit.rule.id not in explained]
    for root in roots:
        _absorb(root, root, effects)
    roots.sort(key=_order)
    if roots and roots[0].is_logged_error:
        for hit in [hit for hit in roots[1:] if hit.rule.kind == "consequence"]:
            roots[0].consequences += hit.evidence
            roots.remove(hit)
    return roots


def _order(hit: Hit) -> tuple[int, bool, int, int]:
    in_log = hit.position is not None and hit.rule.kind != "consequence"
    return _SEVERITIES.index(hit.severity), not in_log, _KINDS.index(hit.rule.kind), hit.position or 0


def _accounts_for(cause: Hit, effect: Hit) -> bool:
    """A harmless message accounts only for another reading of the same line."""
    can_fail = cause.rule.severity == "error"
    return effect.rule.id in cause.rule.explains and (can_fail or cause.position == effect.position)


def _absorb(root: Hit, hit: Hit, effects: Mapping[str, list[Hit]]) -> None:
    """A cause is as grave as the worst that it led to."""
    for effect in effects[hit.rule.id]:
        # A remark on a setting bears the cause out, and did not follow from it.
        is_remark = effect.position is None and effect.rule.severity != "error"
        (root.evidence if is_remark else root.consequences).extend(effect.evidence)
        root.values = {**effect.values, **root.values}
        root.position = effect.position if root.position is None else root.position
        if root.rule.severity == "error":
            root.severity = gravest(root.severity, effect.severity)
        _absorb(root, effect, effects)
