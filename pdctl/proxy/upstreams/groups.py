"""Which engines may share a request: those of one deployment that have the request's model.

A deployment is the engines with the same base model. One that has not said what it serves may serve
anything, so it belongs to the only deployment if there is just one.
"""

from collections.abc import Collection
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
            [engine for engine in engines if engine.role == role and engine.is_usable] for role in ROLES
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
        self.by_model: dict[str, EngineGroup] = {}
        self.ambiguous: set[str] = set()  # names that several deployments have
        if self.has_several:
            self.others = EngineGroup(unlisted)  # for a name that no engine lists
            self.deployments = {name: EngineGroup(members[name], name) for name in members}
            for name in members:
                self._add_models(members[name], self.deployments[name])
            if unlisted:
                self.deployments[""] = self.others
        else:
            self.others = self.by_model[""] = self.everyone
            self.deployments = {"": self.everyone}
            self._add_models(engines, self.everyone)

    def of_model(self, name: str) -> EngineGroup:
        return self.by_model.get(name) or self.others

    def of_engine(self, engine: "Upstream") -> EngineGroup:
        return self.deployments.get(engine.deployment) or self.others

    def _add_models(self, engines: Collection["Upstream"], deployment: EngineGroup) -> None:
        for name in dict.fromkeys(name for engine in engines for name in engine.listing.cards):
            if name in self.by_model:  # one model's KV means nothing to another, so they can't be mixed
                self.ambiguous.add(name)
                continue
            able = [engine for engine in engines if name in engine.listing.cards or not engine.deployment]
            is_whole = len(able) == len(engines)
            self.by_model[name] = deployment if is_whole else EngineGroup(able, deployment.deployment)
