"""Put pydantic's findings in the user's terms, at the line that caused them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pdctl.errors import BadInputError, SeveralFaultsError
from pdctl.topology.binding import Cursor, dotted
from pdctl.topology.document import Place
from pdctl.topology.section import SettingError
from pdctl.topology.spelling import nearest, shown

_EXPECTED = {
    "int_parsing": "a whole number",
    "int_parsing_size": "a smaller number",
    "int_from_float": "a whole number",
    "float_parsing": "a number of seconds, or a time such as 5min",
    "finite_number": "a finite number",
    "bool_parsing": "true or false",
    "string_too_short": "a value that is not empty",
    "string_too_long": "at most {max_length} characters",
    "greater_than": "more than {gt:.0f}",
    "greater_than_equal": "{ge:.0f} or more",
    "less_than": "less than {lt:.0f}",
    "less_than_equal": "{le:.0f} or less",
}


def all_at_once(faults: Sequence[BadInputError], origin: Place) -> BadInputError:
    """One error that lists each fault with its fix: the file's by line, and then those of the options."""
    if len(faults) == 1:
        return faults[0]

    def line(fault: BadInputError) -> float:
        match = re.match(rf"{re.escape(origin.source)}:(\d+):", fault.message)
        return int(match[1]) if match else float("inf")

    return SeveralFaultsError(sorted(faults, key=line), f"{origin}: ")


def explain(finding: Mapping[str, Any], at: Cursor, origin: Place) -> BadInputError:
    context = finding.get("ctx", {})
    cause = context.get("error")
    path = tuple(part for part in finding["loc"] if part != "[key]")
    if isinstance(cause, SettingError) and cause.key:
        path = (*path, cause.key)
    place = at.place_of(path) or origin
    name = dotted(path) or "the topology"
    if cause is not None:
        fix = cause.fix if isinstance(cause, SettingError) else ""
        return place.error(f"{name}: {str(cause)[:300]}", fix[:300])
    if finding["type"] not in _EXPECTED:
        return place.error(f"{name}: {finding['msg']}")
    expected = _EXPECTED[finding["type"]].format(**context)
    guess = finding["type"] == "bool_parsing" and nearest(str(finding["input"]), ("true", "false"))
    fix = f"Did you mean `{guess}`?" if guess else f"Write {expected}."
    return place.error(f"{name}: expected {expected}, not {shown(finding['input'])}", fix)
