"""How many tokens a KV cache holds: as pdctl plans it, and as vLLM logs it. The two must be equal."""

import re


def planned_tokens(choices, role):
    """`choices` as in `pdctl plan --json`, or a Plan's."""
    rows = (choice if isinstance(choice, dict) else vars(choice) for choice in choices)
    value = next(row["value"] for row in rows if row["subject"] == f"{role} KV cache")
    return _number(re.search(r"([\d,]+) tokens", value)[1])


def logged_tokens(log):
    """At the engine's last start."""
    return _number(re.findall(r"KV cache size: ([\d,]+) tokens", log)[-1])


def _number(text):
    return int(text.replace(",", ""))
