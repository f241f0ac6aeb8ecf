"""The rules, loaded from rulebook/FAMILY.yaml. CONTRIBUTING.md describes their fields."""

import difflib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from pdctl.doctor.finding import Severity
from pdctl.doctor.log_timeline import DIES, Phase
from pdctl.errors import BadInputError

_FOLDER = Path(__file__).parent / "rulebook"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


Kind = Literal["cause", "symptom", "wrapper", "consequence"]
KINDS = get_args(Kind)  # in the order of printing
# Of an error: raised outside vLLM and torch, or during an import; raised on purpose, or by accident.
Shape = Literal["foreign", "importing", "reason", "explained", "slip"]


@dataclass(frozen=True, kw_only=True)
class Conditions:
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()  # `unknown` stands for text that does not show one
    packages: tuple[str, ...] = ()  # requirements, such as vllm<0.11
    settings: tuple[
        str, ...
    ] = ()  # patterns for the start of NAME=VALUE: a setting, or a fact of the machine
    ruled_out_by: tuple[str, ...] = ()  # the same, of which none may be known


@dataclass(frozen=True, kw_only=True)
class RuleCase(Conditions):
    """One of a message's several causes, and how to tell it."""

    cause: str
    fix: str
    summary: str = ""
    commands: tuple[str, ...] = ()
    probe: str | None = None  # the rule's, unless it is given
    phase: Phase | None = None
    shape: tuple[Shape, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Rule(Conditions):
    id: str
    family: str
    summary: str
    source: str
    cause: str
    fix: str
    commands: tuple[str, ...] = ()
    probe: str = ""  # what confirms or drops it: a kind in probes.py, and its subject
    cases: tuple[RuleCase, ...] = ()
    severity: Severity = "error"
    kind: Kind = "cause"
    # Where its conditions hold, it fires on any of these, or when a function in checks/ yields it.
    match: tuple[str, ...] = ()
    mentions: tuple[str, ...] = ()  # words in an error that no rule matches
    at_end: bool = False  # only the log's last line counts
    explains: tuple[str, ...] = ()  # rules whose findings are folded under this one
    leads_to: tuple[str, ...] = ()  # patterns for later errors that follow from this one
    heading: bool = False  # its message only announces a reason, which comes first where the log states it
    blames_vllm: bool = False  # or torch, so it is no account of an error that another package raised
    involves_peer: bool = False  # the other side's death gives the same message
    survivable: bool = False  # only a note if the server went on to serve
    degrades: bool = False  # a warning even if it did
    fatal_warning: bool = False  # an error even where the log calls it a warning

    @property
    def is_fallback(self) -> bool:
        """Whether it only presents an error that no rule knows."""
        return bool(self.mentions) or self.id == "unknown-error"

    @property
    def is_specific(self) -> bool:
        """Whether its message says something of its own."""
        return self.kind in ("cause", "symptom") and not self.heading

    def worded_for(self, case: RuleCase) -> "Rule":
        summary = case.summary or self.summary
        probe = self.probe if case.probe is None else case.probe
        return replace(
            self, summary=summary, cause=case.cause, fix=case.fix, commands=case.commands, probe=probe
        )


@cache
def all_rules() -> tuple[Rule, ...]:
    rules = []
    for path in sorted(_FOLDER.glob("*.yaml")):
        shared = yaml.load(path.read_text(encoding="utf-8"), _LOADER)
        for entry in shared.pop("rules"):
            cases = [RuleCase(**_frozen(case)) for case in entry.get("cases", ())]
            if entry.pop("reports_death", False):
                entry["match"] = [DIES, *entry["match"]]
            rules.append(Rule(**_frozen({"family": path.stem, **shared, **entry, "cases": cases})))
    return tuple(rules)


def _frozen(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}


@cache
def find_rule(rule_id: str) -> Rule:
    rules = {rule.id: rule for rule in all_rules()}
    if rule_id in rules:
        return rules[rule_id]
    close = difflib.get_close_matches(rule_id[:100], rules, n=3, cutoff=0.5)
    fix = f"Did you mean {' or '.join(close)}?" if close else "Use the id in brackets after a finding."
    raise BadInputError(f"doctor has no rule {rule_id[:100]!r}", fix)
