"""Which engines may share a request: those of one deployment and one fingerprint that have its model.

A deployment is the engines with the same base model's name. One that has not said what it serves may serve
anything, so it belongs to the only deployment if there is just one.

A deployment has several fingerprints while its model is replaced. The one with the most usable engines
takes all new requests, so clients change models once, and not back and forth. Unified engines that have the
same model under another fingerprint share those requests.
"""

from collections import Counter
from collections.abc import Collection, Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pdctl.proxy.upstreams.table import Upstream

ROLES = ("prefill", "decode", "unified")


class EngineGroup:
    def __init__(self, engines: Collection["Upstream"], deployment: str = "", fingerprint: str = "") -> None:
        self.engines = list(engines)  # also those that are out or draining
        self.deployment = deployment  # its key in `Groups.deployments`
        self.fingerprint = fingerprint
        self.is_split = any(engine.role != "unified" for engine in engines)
        self.contexts_differ = len({engine.listing.context for engine in engines}) > 1
        # The usable engines of each role, the one that was chosen longest ago first.
        self.prefills, self.decodes, self.unified = (
            [engine for engine in engines if engine.role == role and engine.health.is_usable]
            for role in ROLES
        )

    @property
    def checkpoint(self) -> str:
        """Empty unless all of its engines are known to have one."""
        known = {engine.checkpoint for engine in self.engines}
        return known.pop() if len(known) == 1 else ""

    @property
    def usable(self) -> list["Upstream"]:
        return self.decodes + self.unified + self.prefills

    @property
    def draining(self) -> list["Upstream"]:
        """Those that still work, although they take no new requests."""
        return [each for each in self.engines if each.health.is_draining and each.health.state.takes_work]

    @property
    def generators(self) -> list["Upstream"]:
        return self.decodes + self.unified or self.prefills

    @property
    def lacks_role(self) -> bool:
        return self.is_split and not (self.prefills and self.decodes)

    def can_serve(self, *, may_fall_back: bool) -> bool:
        return bool(self.usable if may_fall_back else self.unified or (self.prefills and self.decodes))


NOBODY = EngineGroup(())


class Groups:
    """Made anew at each change, so that a request finds its engines with one lookup."""

    def __init__(self, engines: Collection["Upstream"]) -> None:
        self.everyone = EngineGroup(engines)
        self.has_several = len({engine.deployment for engine in engines} - {""}) > 1
        members: dict[str, dict[str, list[Upstream]]] = {}
        for engine in engines:
            name = engine.deployment if self.has_several else ""
            members.setdefault(name, {}).setdefault(engine.fingerprint, []).append(engine)
        # Of each deployment where some engines get no new requests, their fingerprints.
        self.mixed: dict[str, set[str]] = {}
        # Of each deployment, the group that takes its new requests.
        self.deployments: dict[str, EngineGroup] = {}
        self._whole: dict[tuple[str, str], EngineGroup] = {}  # by deployment and fingerprint
        # By a model's name, each group that has it, the first choice first. Any may serve a nameless request.
        self.choices: dict[str, list[EngineGroup]] = {}
        for name in sorted(members, key=lambda name: not name):
            parts = [EngineGroup(own, name, fingerprint) for fingerprint, own in members[name].items()]
            _largest_first(parts)
            chosen = self.deployments[name] = _for_new_requests(parts)
            if left_out := {engine for group in parts for engine in group.engines} - set(chosen.engines):
                self.mixed[name] = {engine.fingerprint for engine in left_out}
            for group in parts:
                self._whole[name, group.fingerprint] = group
                self._add_models(group)
        if self.has_several:
            self.others = self.deployments.get("", NOBODY)  # for a name that no engine lists
        else:
            self.others = self.deployments.setdefault("", NOBODY)
            # An engine of a new fingerprint takes work before its list has been read.
            unlisted = [each for each in self._whole.values() if not any(e.deployment for e in each.engines)]
            for groups in self.choices.values():
                groups += unlisted
        self.ambiguous = {
            name for name, groups in self.choices.items() if len({each.deployment for each in groups}) > 1
        }
        self.choices[""] = sorted(
            self._whole.values() or [NOBODY], key=lambda each: not each.decodes + each.unified
        )
        for groups in self.choices.values():
            groups.sort(key=lambda group: not group.usable)
        self.by_model = {name: _for_new_requests(groups) for name, groups in self.choices.items()}

    def of_model(self, name: str, avoid: Container["Upstream"] = ()) -> EngineGroup:
        for group in (self.by_model.get(name, NOBODY), *self.choices.get(name, ())):
            if any(engine not in avoid for engine in group.usable):
                return group
        return self.by_model.get(name) or self.others

    def of_engine(self, engine: "Upstream", model: str = "") -> EngineGroup:
        return self.of_fingerprint(engine.deployment, engine.fingerprint, model)

    def of_fingerprint(self, deployment: str, fingerprint: str, model: str = "") -> EngineGroup:
        """Its engines with that model. One model's KV and token ids mean nothing to another."""
        if not self.has_several:
            deployment = ""
        for group in self.choices.get(model, ()):
            if group.fingerprint == fingerprint and group.deployment == deployment:
                return group
        return self._whole.get((deployment, fingerprint), NOBODY)

    def _add_models(self, whole: EngineGroup) -> None:
        engines = whole.engines
        for name in dict.fromkeys(name for engine in engines for name in engine.listing.cards):
            able = [engine for engine in engines if name in engine.listing.cards or not engine.deployment]
            is_whole = len(able) == len(engines)
            group = whole if is_whole else EngineGroup(able, whole.deployment, whole.fingerprint)
            self.choices.setdefault(name, []).append(group)


def _largest_first(groups: list[EngineGroup]) -> None:
    """By the engines that would generate if each took the new requests."""
    unified = Counter(engine.checkpoint for group in groups for engine in group.unified)

    def size(group: EngineGroup) -> tuple[int, int]:
        shared = unified[group.checkpoint] if group.checkpoint else len(group.unified)
        return len(group.decodes) + shared, len(group.prefills)

    groups.sort(key=size, reverse=True)


def _for_new_requests(groups: list[EngineGroup]) -> EngineGroup:
    """The first, with the others' unified engines that have its model. Those exchange no KV."""
    first, *others = groups
    checkpoint = first.checkpoint
    peers = [
        engine
        for group in others
        if checkpoint and (group.deployment, group.checkpoint) == (first.deployment, checkpoint)
        for engine in group.engines
        if engine.role == "unified"
    ]
    return EngineGroup(first.engines + peers, first.deployment, first.fingerprint) if peers else first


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
