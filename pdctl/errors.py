"""The errors that users see: what went wrong, and how to fix it."""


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
