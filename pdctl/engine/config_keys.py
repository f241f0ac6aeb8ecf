"""Reading a model's config, where each family has its own names and any value may be wrong."""

from typing import Any

Config = dict[str, Any]


def number(config: Config, *keys: str) -> int:
    """The first of `keys` that holds a positive whole number, else 0."""
    return next((config[key] for key in keys if type(config.get(key)) is int and 0 < config[key] < 2**40), 0)


def section(config: Config, *keys: str) -> Config:
    return next((config[key] for key in keys if isinstance(config.get(key), dict)), {})


def items(config: Config, *keys: str) -> list[Any]:
    return next((config[key] for key in keys if isinstance(config.get(key), list)), [])
