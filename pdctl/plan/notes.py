"""What the planner has to say, gathered as it goes."""

from dataclasses import dataclass, field

from pdctl.plan.result import Choice


@dataclass
class Notes:
    choices: list[Choice] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def choose(self, subject: str, value: object, reason: str) -> None:
        self.choices.append(Choice(subject, str(value), reason))

    def assume(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def copy(self) -> "Notes":
        """Each stage adds to a copy, since its result may be given up."""
        return Notes([*self.choices], [*self.assumptions], [*self.warnings])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
