"""The rules, loaded from rules/FAMILY.yaml. docs/doctor.md describes their fields."""

import difflib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import yaml

from pdctl.doctor.finding import Severity
from pdctl.errors import BadInputError

_FOLDER = Path(__file__).parent / "rules"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Rule:
    id: str
    family: str
    summary: str
    cause: str
    fix: str
    source: str
    commands: tuple[str, ...] = ()
    severity: Severity = "error"
    kind: Literal["cause", "symptom", "consequence"] = "cause"
    # It fires on any of these, or on the function of its name in checks/ ...
    match: tuple[str, ...] = ()
    raised_in: tuple[str, ...] = ()  # the file that raised an error which no rule matches
    mentions: tuple[str, ...] = ()  # words in such an error
    # ... provided that all of these hold.
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()  # `unknown` stands for text that does not show one
    explains: tuple[str, ...] = ()  # rules whose findings are folded under this one
    survivable: bool = False  # only a note if the server went on to serve
    fatal_warning: bool = False  # an error even where the log calls it a warning


@cache
def all_rules() -> tuple[Rule, ...]:
    rules = []
    for path in sorted(_FOLDER.glob("*.yaml")):
        document = yaml.load(path.read_text(encoding="utf-8"), _LOADER)
        for entry in document["rules"]:
            fields = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
            rules.append(Rule(**{"family": path.stem, "source": document["source"], **fields}))
    return tuple(rules)


def find_rule(rule_id: str) -> Rule:
    rules = {rule.id: rule for rule in all_rules()}
    if rule_id in rules:
        return rules[rule_id]
    close = difflib.get_close_matches(rule_id[:100], rules, n=3, cutoff=0.5)
    fix = f"Did you mean {' or '.join(close)}?" if close else "Use the id in brackets after a finding."
    raise BadInputError(f"doctor has no rule {rule_id[:100]!r}", fix)
