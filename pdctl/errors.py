"""The errors that users see: what went wrong, and how to fix it."""

from collections.abc import Iterable, Sequence

MAX_FAULTS = 20  # in one refusal


class PdctlError(Exception):
    """Something failed. The CLI prints it without a traceback."""

    exit_code = 1

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix


class BadInputError(PdctlError):
    """The user's input is wrong, or asks for the impossible."""

    exit_code = 2


class SeveralFaultsError(BadInputError):
    """Lists each fault with its fix, so that one round of edits mends them all."""

    def __init__(self, faults: Sequence[BadInputError], place: str = "") -> None:
        listed = faults[:MAX_FAULTS]
        entries = (f"\n  {each.message}" + (f"\n    fix: {each.fix}" if each.fix else "") for each in listed)
        number = len(faults) if len(faults) <= MAX_FAULTS else f"over {MAX_FAULTS}"
        super().__init__(f"{place}there are {number} faults{''.join(entries)}")
        self.faults = faults


def refuse_all(errors: Iterable[BadInputError]) -> None:
    """Raises them as one error, if there are any."""
    faults: dict[str, BadInputError] = {}
    for error in errors:
        for fault in error.faults if isinstance(error, SeveralFaultsError) else [error]:
            faults.setdefault(fault.message, fault)
    if faults:
        raise SeveralFaultsError([*faults.values()]) if len(faults) > 1 else next(iter(faults.values()))
