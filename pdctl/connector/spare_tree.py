"""The processes that a spare keeps waiting, as the plan describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Process:
    imports: Sequence[str] = ()  # with none, it is a fork of its parent; else it is spawned, and imports
    env: Mapping[str, str] = field(default_factory=dict)  # added to its parent's
    children: Sequence["Process"] = ()  # in the order in which vLLM spawns them

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Process":
        return cls(fields["imports"], fields["env"], [*map(cls.read, fields["children"])])
