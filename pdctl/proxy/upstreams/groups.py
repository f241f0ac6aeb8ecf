"""Which engines may share a request: those of one deployment that have the request's model.

A deployment is the engines with the same base model. One that has not said what it serves may serve
anything, so it belongs to the only deployment if there is just one.
"""

from collections.abc import Collection, Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pdctl.proxy.upstreams.table import Upstream

ROLES = ("prefill", "decode", "unified")


class EngineGroup:
    __slots__ = ("decodes", "deployment", "is_split", "prefills", "unified")

    def __init__(self, engines: Collection["Upstream"], deployment: str = "") -> None:
        self.deployment = deployment  # its key in `Groups.deployments`
        self.is_split = any(engine.role != "unified" for engine in engines)
        # The usable engines of each role, the one that was chosen longest ago first.
        self.prefills, self.decodes, self.unified = (
            [engine for engine in engines if engine.role == role and engine.health.is_usable]
            for role in ROLES
        )

    @property
    def usable(self) -> list["Upstream"]:
        return self.decodes + self.unified + self.prefills

    @property
    def generators(self) -> list["Upstream"]:
        return self.decodes + self.unified or self.prefills

    @property
    def lacks_role(self) -> bool:
        return self.is_split and not (self.prefills and self.decodes)

    def can_serve(self, *, may_fall_back: bool) -> bool:
        return bool(self.usable if may_fall_back else self.unified or (self.prefills and self.decodes))


class Groups:
    """Made anew at each change, so that a request finds its engines with one lookup."""

    def __init__(self, engines: Collection["Upstream"]) -> None:
        self.everyone = EngineGroup(engines)
        members: dict[str, list[Upstream]] = {}
        for engine in engines:
            members.setdefault(engine.deployment, []).append(engine)
        unlisted = members.pop("", [])
        self.has_several = len(members) > 1
        # By a model's name, a group for each deployment that has it. Any may serve a request with no name.
        self.choices: dict[str, list[EngineGroup]] = {}
        if self.has_several:
            self.others = EngineGroup(unlisted)  # for a name that no engine lists
            self.deployments = {name: EngineGroup(members[name], name) for name in members}
            for name in members:
                self._add_models(members[name], self.deployments[name])
            if unlisted:
                self.deployments[""] = self.others
        else:
            self.others = self.everyone
            self.deployments = {"": self.everyone}
            self._add_models(engines, self.everyone)
        self.ambiguous = {name for name, groups in self.choices.items() if len(groups) > 1}
        self.choices[""] = sorted(self.deployments.values(), key=lambda each: not each.decodes + each.unified)
        for groups in self.choices.values():
            groups.sort(key=lambda group: not group.usable)
        self.by_model = {name: groups[0] for name, groups in self.choices.items()}

    def of_model(self, name: str, avoid: Container["Upstream"] = ()) -> EngineGroup:
        for group in self.choices.get(name, ()):
            if any(engine not in avoid for engine in group.usable):
                return group
        return self.by_model.get(name) or self.others

    def of_engine(self, engine: "Upstream", model: str = "") -> EngineGroup:
        """Its own deployment's engines with that model. One model's KV means nothing to another."""
        own = self.deployments.get(engine.deployment) or self.others
        return next((each for each in self.choices.get(model, ()) if each.deployment == own.deployment), own)

    def _add_models(self, engines: Collection["Upstream"], deployment: EngineGroup) -> None:
        for name in dict.fromkeys(name for engine in engines for name in engine.listing.cards):
            able = [engine for engine in engines if name in engine.listing.cards or not engine.deployment]
            is_whole = len(able) == len(engines)
            group = deployment if is_whole else EngineGroup(able, deployment.deployment)
            self.choices.setdefault(name, []).append(group)


def name_deployments(engines: Collection["Upstream"]) -> None:
    """Each gets a name that it serves. While a model is renamed, some engines have more names than others."""
    aliases = {engine: engine.listing.aliases for engine in engines}
    kinds = dict.fromkeys(aliases.values())
    shared = {}
    for kind in filter(None, kinds):
        first, *others = (other for other in kinds if not set(kind).isdisjoint(other))
        shared[kind] = next((alias[0] for alias in first if all(alias in other for other in others)), "")
    for engine in engines:
        engine.deployment = shared.get(aliases[engine]) or engine.listing.base_model
