"""Secret values never enter a manifest: each becomes a reference to a key of the user's Secret."""

import re
from collections.abc import Mapping, Sequence

from pdctl.export.kubernetes.text import Object, literal, present
from pdctl.masking import mask_argv, mask_env


class Secrets:
    def __init__(self, name: str) -> None:
        self.name = name
        self._values: dict[str, str] = {}

    @property
    def required_keys(self) -> list[str]:
        return list(self._values)

    def optional(self, variable: str) -> Object:
        return self._reference(variable, variable, optional=True)

    def required(self, variable: str, value: str) -> Object:
        """Where the roles' values differ, the second gets the key NAME_2."""
        key, number = variable, 1
        while self._values.setdefault(key, value) != value:
            number += 1
            key = f"{variable}_{number}"
        return self._reference(variable, key)

    def env(self, env: Mapping[str, str]) -> list[Object]:
        masked = mask_env(env)
        return [
            {"name": name, "value": literal(value)} if masked[name] == value else self.required(name, value)
            for name, value in env.items()
        ]

    def argv(self, argv: Sequence[str]) -> tuple[list[str], list[Object]]:
        """The words, and the variables that the kubelet fills into them."""
        words: list[str] = []
        variables: list[Object] = []
        flag, values = "", 0
        for word, masked in zip(argv, mask_argv(argv), strict=True):
            head, value = "", word
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                head, values = flag + equals, 0
            if masked == word:
                words.append(literal(word))
                continue
            values += 1
            name = re.sub(r"\W", "_", f"ARG_{flag.lstrip('-')}{f'_{values}' * (values > 1)}").upper()
            variables.append(self.required(name, value))
            words.append(f"{head}$({name})")
        return words, variables

    def _reference(self, variable: str, key: str, *, optional: bool | None = None) -> Object:
        source = present({"name": self.name, "key": key, "optional": optional})
        return {"name": variable, "valueFrom": {"secretKeyRef": source}}
