"""The vLLM flags and variables in a topology, sorted by what the planner does with them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError
from pdctl.masking import mask_text
from pdctl.plan.inputs.cache_manager import cache_manager_flags
from pdctl.plan.inputs.owned import OWNED, OwnedSetting, owned_in
from pdctl.plan.inputs.raw_connectors import CONNECTOR_FLAGS, NAME, RawConnectors, read_connectors
from pdctl.plan.notes import Notes
from pdctl.topology.limits import own_engines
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
    given = {role: without_unset(topology.settings(role)) for role in topology.roles}
    refuse_unsupported(topology, given)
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


def without_unset(settings: EngineSettings) -> EngineSettings:
    return settings.without(*(name for name in settings if name in OWNED and _is_off(settings.written(name))))


def _is_off(value: Any) -> bool:
    return value is None or value is False


def refuse_unsupported(topology: Topology, given: RoleSettings) -> None:
    asked = {
        name: (settings.written(name), row.unsupported)
        for settings in given.values()
        for name, row in SETTINGS.items()
        if row.unsupported and not _is_off(settings.get(name))
    }
    if asked:
        listed = " and ".join(f"`{name}: {str(value)[:20]}`" for name, (value, _) in asked.items())
        facts = ", and ".join(dict.fromkeys(fact for _, fact in asked.values()))
        raise BadInputError(
            f"the topology has {listed}, but {facts}",
            "Use `replicas` and `tensor_parallel`. "
            f"To keep this layout, {own_engines(topology.roles, topology.platform)}.",
        )


def _one_sided(given: RoleSettings) -> Iterator[tuple[Role, str]]:
    """Planned flags that only one role sets. Refuses any other difference in what must match."""
    for name, row in SETTINGS.items():
        meanings = {role: settings.meaning(name) for role, settings in given.items() if row.must_match}
        if meanings.get("prefill") == meanings.get("decode"):
            continue
        setters = [role for role, meaning in meanings.items() if meaning is not None]
        if not row.is_planned or len(setters) > 1:
            prefill, decode = (
                mask_text(str(given[role].written(name) if role in setters else "none"))[:200]
                for role in given
            )
            raise BadInputError(
                f"`{name}` must be the same for both roles, but prefill has {prefill} "
                f"and decode has {decode}",
                "Set it once, under `engine.args`.",
            )
        yield setters[0], name
