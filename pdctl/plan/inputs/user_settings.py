"""The vLLM flags and variables in a topology, sorted by what the planner does with them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.plan.inputs.cache_manager import cache_manager_flags
from pdctl.plan.inputs.engine_key import with_key_in_env
from pdctl.plan.inputs.owned import OwnedSetting, owned_in, switched_off
from pdctl.plan.inputs.raw_connectors import CONNECTOR_FLAGS, NAME, RawConnectors, read_connectors
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role, Topology

RoleSettings = Mapping[Role, EngineSettings]
_SET_ONCE = "Set it once, under `engine.args`: both roles need the same."


@dataclass(frozen=True)
class UserSettings:
    settings: RoleSettings  # passed on to the engines
    owned: Mapping[Role, tuple[OwnedSetting, ...]]  # checked against the plan
    connectors: RawConnectors  # built into each engine's own config

    def common(self, flag: str) -> Any:
        """The value of a flag that the roles must agree on."""
        return next(iter(self.settings.values())).get(flag)

    def anywhere(self, name: str) -> bool:
        return any(settings.get(name) for settings in self.settings.values())

    @property
    def dtype(self) -> str | None:
        return self.common("dtype") or None

    @property
    def max_model_len(self) -> int | None:
        return self.common("max-model-len") or None

    @property
    def block_size(self) -> int | None:
        return self.common("block-size") or None

    @property
    def speculates(self) -> bool:
        return self.anywhere("speculative-config")


def read_user_settings(topology: Topology, engine: Engine, model: Model, notes: Notes) -> UserSettings:
    """Without the values that can't be read: faults.py refuses those."""
    written = {role: with_key_in_env(topology.settings(role, engine.capabilities)) for role in topology.roles}
    given = {role: own.without(*own.unreadable(), *switched_off(own)) for role, own in written.items()}
    connectors = read_connectors(topology, given, engine.version, notes)
    for role, stack in connectors.stacks.items():
        if names := " and ".join(cache[NAME] for cache in stack.caches):
            notes.choose(f"{role}'s own connector", names, "set in the topology")
    owned = {role: [*owned_in(settings, topology.model)] for role, settings in given.items()}
    if topology.unified is None:
        for role, name in _one_sided(given):
            owned[role].append(OwnedSetting(given[role], name, _SET_ONCE))
    needed = EngineSettings(cache_manager_flags(connectors, given, model, notes))
    passed_on = {
        role: settings.without(*CONNECTOR_FLAGS, "model", *(each.name for each in owned[role])).over(needed)
        for role, settings in given.items()
    }
    return UserSettings(passed_on, {role: tuple(own) for role, own in owned.items()}, connectors)


def _one_sided(given: RoleSettings) -> Iterator[tuple[Role, str]]:
    """Planned flags that only one role sets."""
    for name, row in SETTINGS.items():
        if row.must_match and row.is_planned:
            setters = [role for role, settings in given.items() if settings.meaning(name) is not None]
            if len(setters) == 1:
                yield setters[0], name
