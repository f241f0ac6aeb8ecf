"""Leave out of a fix what the user has already done."""

import re
from collections.abc import Mapping, Sequence

from pdctl.doctor.catalog import Rule
from pdctl.doctor.facts import Facts

_SETTING = re.compile(
    r"(?<![\w-])(--[a-z][a-z-]+)(?:[ =]([^\s`-][^\s`]*))?"
    r"|\b([A-Z][A-Z0-9]*_[A-Z0-9_]+)=([^\s;`]*[^\s;.,`])"
    r'|"(kv_\w+)": "(\w+)"'
)
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")
_ALTERNATIVE = re.compile(r"([;,] (?:or|and) |; )(?![^(]*\))")  # but not between parentheses
_UNDOES = re.compile(r"\b(?:remove|drop|unset|without|leave)\b", re.IGNORECASE)
_PIN = re.compile(r"([\w-]+)==([\w.+]+)(?:\s|$)")


def remaining_advice(fix: str, settings: Mapping[str, str]) -> str:
    """The fix without each clause whose settings are in effect, which are then named as such."""
    done: list[str] = []
    sentences = []
    for sentence in _SENTENCE_END.split(fix):
        parts = ["", *_ALTERNATIVE.split(sentence.removesuffix("."))]
        clauses = [
            (joint, text, _in_effect(text, settings))
            for joint, text in zip(parts[::2], parts[1::2], strict=True)
        ]
        done += [setting for _, _, found in clauses for setting in found]
        kept = [(joint, text) for joint, text, found in clauses if not found]
        if len(kept) == len(clauses):
            sentences.append(sentence)
        elif kept:
            rest = kept[0][1] + "".join(joint + text for joint, text in kept[1:])
            sentences.append(f"{rest[0].upper()}{rest[1:]}.")
    if not done:
        return fix
    already = f"Already set, and not enough: {', '.join(dict.fromkeys(done))}."
    return " ".join([*sentences, already] if sentences else [already, Rule.fix])


def remaining_commands(commands: Sequence[str], facts: Facts) -> tuple[str, ...]:
    """Without those that export a value which is set, or install a version which is installed."""
    replaces = any(word in command for command in commands for word in ("uninstall", "reinstall"))

    def is_done(command: str) -> bool:
        if command.startswith("export "):
            return bool(_in_effect(command, facts.settings))
        pin = _PIN.search(command)
        return bool(pin and not replaces and facts.packages.get(pin[1]) == pin[2])

    return tuple(command for command in commands if not is_done(command))


def _in_effect(clause: str, settings: Mapping[str, str]) -> list[str]:
    """The settings that the clause asks for, if the user has all of them, or one of its alternatives."""
    named = list(_SETTING.finditer(clause))
    found = []
    for match in named:
        name, value = [*filter(None, match.groups()), ""][:2]
        if name in settings and _plain(settings[name]) == _plain(value):
            found.append(match[0])
    is_met = len(found) == len(named) or " or " in clause
    return found if is_met and not _UNDOES.search(clause) else []


def _plain(value: str) -> str:
    value = value.strip("'\"").lower().removeprefix("torch.")
    return "float16" if value == "half" else value
