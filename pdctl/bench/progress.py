"""How long jobs tell their caller where they are."""


class BenchProgress:
    """Shows nothing. The CLI's subclass draws a bar."""

    def note(self, text: str) -> None:
        """Something to know, which stays on the screen."""

    def start(self, text: str, requests: int | None = None) -> None:
        """A stage begins, of so many requests if that is known."""

    def advance(self) -> None:
        """One request has ended."""


QUIET = BenchProgress()
