"""Refusals whose advice has been tried: a change to the topology is offered only if it then plans."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from pdctl.engine.settings import full_name
from pdctl.errors import BadInputError
from pdctl.topology.schema import Role, RoleSpec, Topology, TransferSpec

_T = TypeVar("_T")
Change = Callable[[Topology], Topology]


@dataclass(frozen=True)
class Advice:
    text: str  # a clause, such as "free some memory"
    change: Change | None = None  # None for what lies outside the topology, and so can't be tried


class AdvisedError(BadInputError):
    def __init__(self, message: str, *advice: Advice) -> None:
        super().__init__(message, _sentence(advice))
        self.advice = advice


def with_tried_advice(plan: Callable[[Topology], _T], topology: Topology) -> _T:
    try:
        return plan(topology)
    except AdvisedError as error:
        obstacles = {advice: _obstacle(plan, topology, advice) for advice in error.advice}
        kept = [advice for advice, obstacle in obstacles.items() if not obstacle]
        error.advice, error.fix = tuple(kept), _sentence(kept)
        if not kept:  # each meets another obstacle, which is the most that can be said
            first, behind = next((advice, each) for advice, each in obstacles.items() if each)
            error.fix = f"{_sentence([first])} That is not enough, since then {behind.message}."
        raise


def _obstacle(plan: Callable[[Topology], object], topology: Topology, advice: Advice) -> BadInputError | None:
    try:
        if advice.change:
            plan(advice.change(topology))
    except BadInputError as error:
        return error
    return None


def _sentence(advice: Iterable[Advice]) -> str:
    text = ", or ".join(each.text for each in advice)
    return text and f"{text[0].upper()}{text[1:]}."


def use_unified(topology: Topology) -> Advice:
    roles = {"unified": RoleSpec(), "prefill": None, "decode": None, "transfer": TransferSpec()}
    text = "use a `unified:` role" + (" with no `transfer`" if topology.transfer != TransferSpec() else "")
    return Advice(text, lambda given: given.model_copy(update=roles))


def use_connector(name: str) -> Advice:
    def change(topology: Topology) -> Topology:
        transfer = topology.transfer.model_copy(update={"connector": name})
        return topology.model_copy(update={"transfer": transfer})

    return Advice(f"use `connector: {name}`", change)


def set_flag(flag: str, value: object) -> Advice:
    def without(section: Any) -> dict[str, Any]:
        return {key: each for key, each in section.args.items() if full_name(key) != flag}

    def change(topology: Topology) -> Topology:
        engine = topology.engine.model_copy(update={"args": {**without(topology.engine), flag: value}})
        roles: dict[str, RoleSpec] = {
            role: spec.model_copy(update={"args": without(spec)}) for role, spec in topology.roles.items()
        }
        return topology.model_copy(update={"engine": engine, **roles})

    return Advice(f"set `{flag}: {value}` under engine.args", change)


def set_in_roles(text: str, roles: Collection[Role], **keys: object) -> Advice:
    def change(topology: Topology) -> Topology:
        specs: dict[str, RoleSpec] = {role: topology.roles[role].model_copy(update=keys) for role in roles}
        return topology.model_copy(update=specs)

    return Advice(text, change)


OVERSUBSCRIBE = Advice(
    "set `oversubscribe: true` to let them share",
    lambda topology: topology.model_copy(update={"oversubscribe": True}),
)
USE_CPUS = Advice(
    "set `platform: cpu` and run `pdctl install --platform cpu`",
    lambda topology: topology.model_copy(update={"platform": "cpu"}),
)
