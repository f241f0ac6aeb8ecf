"""The rules in words: `--explain`, and docs/doctor-rules.md (`python -m pdctl.doctor.manual` prints it)."""

from itertools import groupby

from pdctl.doctor.catalog import Rule, all_rules
from pdctl.doctor.facts import Facts
from pdctl.doctor.printing import wrapped
from pdctl.doctor.wording import common_values, fill

_HEADER = """# Doctor's rules

Generated from `pdctl/doctor/rulebook/` by `python -m pdctl.doctor.manual > docs/doctor-rules.md`.
`pdctl doctor --explain ID` prints one rule with its patterns, and [doctor.md](doctor.md) says how they are
applied. A word in capitals stands for a value from the case at hand. Each severity is the highest that the
rule gives by itself."""


def _worded(text: str) -> str:
    return fill(text, common_values(Facts())).strip()


def explain(rule: Rule) -> str:
    lines = [f"{rule.id} ({rule.severity}, family {rule.family})", *wrapped(_worded(rule.summary)), ""]
    lines += [*wrapped(f"Cause: {_worded(rule.cause)}"), "", *wrapped(f"Fix: {_worded(rule.fix)}")]
    lines += [*(f"    {_worded(command)}" for command in rule.commands), ""]
    for case in rule.cases:
        lines += wrapped(f"Where the text shows it: {_worded(case.cause)} {_worded(case.fix)}")
        lines += [*(f"    {_worded(command)}" for command in case.commands), ""]
    conditions = {
        "Fires on text that matches": rule.match,
        "Fires on an unknown error that mentions": rule.mentions,
        "Confirmed or dropped by the probe": (_worded(rule.probe),) if rule.probe else (),
        "Only with": rule.needs,
        "Never with": (*rule.unless, *rule.ruled_out_by),
        "Only on": (", ".join(rule.platforms),) if rule.platforms else (),
        "Leads to errors that match": rule.leads_to,
        "Accounts for": (", ".join(rule.explains),) if rule.explains else (),
    }
    for title, entries in conditions.items():
        if entries:
            lines += [f"{title}:", *(line for entry in entries for line in wrapped(entry, "  ", "    "))]
    if not (rule.match or rule.is_fallback):
        lines.append("Fires on what doctor's own checks find, and on no pattern.")
    return "\n".join([*lines, "", *wrapped(f"Source: {rule.source}")])


def rules_page() -> str:
    parts = [_HEADER]
    for family, group in groupby(all_rules(), key=lambda rule: rule.family):
        rules = list(group)
        parts += [f"## {family}", f"Sources: {rules[0].source}"]
        for rule in rules:
            parts += [
                f"### {rule.id}",
                f"**{_worded(rule.summary)}** ({rule.severity}). {_worded(rule.cause)}",
            ]
            parts.append(f"Fix: {_worded(rule.fix)}")
            if rule.commands:
                parts.append("\n".join(["```sh", *map(_worded, rule.commands), "```"]))
            if rule.cases:
                cases = (f"- {_worded(case.cause)} {_worded(case.fix)}" for case in rule.cases)
                parts += ["Where the text shows which cause it is:", "\n".join(cases)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(rules_page())
