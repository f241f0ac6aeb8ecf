"""Which pairs of engines are proven, and which canaries run next. It reads no clock and does no I/O.

The reconciler and the lone proxy both use it. Each runs the canaries, and decides what follows a failure.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from math import ceil, inf
from typing import Any, Generic, TypeVar

from pdctl.errors import PdctlError

PARTNERS = 8  # for each engine of the larger role

Id = TypeVar("Id", bound=Hashable)
T = TypeVar("T")
_Side = tuple[str, str]  # a group and a role


@dataclass(frozen=True)
class Canary(Generic[Id]):
    prefill: Id
    decode: Id
    is_first: bool  # one of them has yet to pass any


@dataclass(frozen=True)
class _Member(Generic[Id]):
    """It is replaced and never changed, so that a copy of the policy need not copy every pair."""

    side: _Side
    peer_side: _Side
    tried: Mapping[Id, float] = field(default_factory=dict)  # when its latest canary with each peer ended
    failed: Mapping[Id, tuple[float, PdctlError]] = field(default_factory=dict)  # since when, and how
    stale: frozenset[Id] = frozenset()  # the peers to try again at once
    recheck_at: float = inf  # when all its partners turn stale
    rechecked_at: float = -inf  # when its latest canary with a stale peer ended
    check_at: float = inf  # its next turn for a routine canary
    has_passed: bool = False

    @property
    def partner_count(self) -> int:
        return len(self.tried) - len(self.failed)


@dataclass
class ProofPolicy(Generic[Id]):
    """An engine's partners are the peers that passed their latest canary with it."""

    recheck_seconds: float  # the least between two rechecks of an engine
    # Proving every pair costs the square of a cluster's size. This limits the larger role's peers.
    partner_limit: int = PARTNERS
    interval: float = inf  # the longest that an engine goes without a canary
    retry_seconds: float = inf  # after a failure; each later wait is as long as the failure has lasted
    _members: dict[Id, _Member[Id]] = field(default_factory=dict)
    _sizes: Counter[_Side] = field(default_factory=Counter)

    def __contains__(self, engine: Id) -> bool:
        return engine in self._members

    def copy(self) -> "ProofPolicy[Id]":
        return replace(self, _members=copy(self._members), _sizes=copy(self._sizes))

    def add(self, engine: Id, role: str, group: str = "") -> None:
        """Pairs form within a group. A unified engine has no peers."""
        peer_role = {"prefill": "decode", "decode": "prefill"}.get(role, "")
        self._members[engine] = _Member((group, role), (group, peer_role))
        self._sizes[group, role] += 1

    def remove(self, engine: Id) -> None:
        """What was proven of it no longer holds, since it may come back as a new process."""
        if not (member := self._members.pop(engine, None)):
            return
        self._sizes[member.side] -= 1
        for peer in member.tried:
            other = self._members[peer]
            tried, failed = _without(other.tried, engine), _without(other.failed, engine)
            self._update(peer, tried=tried, failed=failed, stale=other.stale - {engine})

    def recheck(self, engine: Id) -> None:
        """Its partners are tried again soon, and stay its partners until then."""
        member = self._members[engine]
        if not self.is_rechecking(engine):
            self._update(engine, recheck_at=member.rechecked_at + self.recheck_seconds)

    def due(self, now: float, busy: Container[Id]) -> list[Canary[Id]]:
        """The canaries to start. An engine is in one at a time, since its counters can't tell two apart.

        The caller must count their engines as `busy` until they end.
        """
        members, canaries = self._members, []
        for engine in [engine for engine, member in members.items() if now >= member.recheck_at]:
            self._update(engine, stale=members[engine].stale | self.partners(engine), recheck_at=inf)
        wanted = {engine: self._quota(member) - len(member.tried) for engine, member in members.items()}
        available = [engine for engine in members if engine not in busy]
        free = self._by_side(sorted(available, key=wanted.__getitem__, reverse=True))
        lacking = self._by_side(engine for engine in members if wanted[engine] > 0)
        for engine in sorted(available, key=lambda each: members[each].partner_count):
            member = members[engine]
            if engine not in free[member.side]:
                continue
            peer = self._next_peer(engine, now, free[member.peer_side], lacking)
            if peer is not None:
                del free[member.side][engine], free[member.peer_side][peer]
                prefill, decode = (peer, engine) if member.side[1] == "decode" else (engine, peer)
                canaries.append(Canary(prefill, decode, not (member.has_passed and members[peer].has_passed)))
        return canaries

    def record(self, prefill: Id, decode: Id, error: PdctlError | None, now: float) -> bool:
        """Returns whether this is news: the pair's first outcome, or another than its last."""
        if prefill not in self or decode not in self:
            return False
        is_first = decode not in self._members[prefill].tried
        failure = self._members[prefill].failed.get(decode)
        has_turned = not is_first and (failure is None) != (error is None)
        for engine, peer in ((prefill, decode), (decode, prefill)):
            member = self._members[engine]
            tried, failed, stale = {**member.tried, peer: now}, _without(member.failed, peer), member.stale
            if error:
                failed[peer] = (failure[0] if failure else now, error)
            if has_turned:  # whatever broke or was mended may be in either engine
                stale = stale.union(tried.keys() - failed.keys() if error else failed)
            wait = max(self.retry_seconds, *(now - since for since, _ in failed.values())) if failed else inf
            # Without a partner it keeps its own turn, at which it tries a new peer.
            own_turn = member.check_at if len(failed) == len(tried) and member.check_at > now else inf
            self._update(
                engine,
                tried=tried,
                failed=failed,
                stale=stale - {peer},
                rechecked_at=now if peer in member.stale else member.rechecked_at,
                check_at=min(now + min(wait, self.interval), own_turn),
                has_passed=member.has_passed or error is None,
            )
        return is_first or has_turned

    def partners(self, engine: Id) -> set[Id]:
        member = self._members[engine]
        return member.tried.keys() - member.failed.keys()

    def failures(self, engine: Id) -> dict[Id, PdctlError]:
        """By peer, where their latest canary failed."""
        return {peer: error for peer, (_, error) in self._members[engine].failed.items()}

    def is_tried(self, engine: Id) -> bool:
        """Whether it has had a canary with as many peers as it should."""
        member = self._members.get(engine)
        return member is not None and len(member.tried) >= self._quota(member)

    def is_rechecking(self, engine: Id) -> bool:
        member = self._members[engine]
        return bool(member.stale) or member.recheck_at < inf

    def _next_peer(
        self, engine: Id, now: float, free: Mapping[Id, None], lacking: Mapping[_Side, Mapping[Id, None]]
    ) -> Id | None:
        """Among the `free` peers, those that lack the most peers of their own come first."""
        member = self._members[engine]
        for peer in member.tried:
            if peer in free and (peer in member.stale or engine in self._members[peer].stale):
                return peer
        is_due = now >= member.check_at
        if engine in lacking[member.side] or (is_due and not member.partner_count):
            # Once it has a partner, it waits for a peer that lacks one too, which halves the canaries.
            preferred = lacking[member.peer_side]
            is_choosy = member.partner_count and any(peer not in member.tried for peer in preferred)
            untried = next((peer for peer in free if peer not in member.tried), None)
            if untried is not None and (untried in preferred or not is_choosy):
                return untried
        if not is_due:
            return None

        def turn(peer: Id) -> float:
            return member.tried[peer] + (0 if peer in member.failed else self.interval)

        oldest = min(member.tried, key=turn, default=None)
        return oldest if oldest in free else None

    def _quota(self, member: _Member[Id]) -> int:
        """An engine of the smaller role has more, so that all of a role get an equal share of the traffic."""
        own, peers = self._sizes[member.side], self._sizes[member.peer_side]
        return min(peers, ceil(self.partner_limit * max(1, peers / own)))

    def _by_side(self, engines: Iterable[Id]) -> dict[_Side, dict[Id, None]]:
        sides: dict[_Side, dict[Id, None]] = defaultdict(dict)
        for engine in engines:
            sides[self._members[engine].side][engine] = None
        return sides

    def _update(self, engine: Id, **fields: Any) -> None:
        self._members[engine] = replace(self._members[engine], **fields)


def _without(by_peer: Mapping[Id, T], peer: Id) -> dict[Id, T]:
    return {each: value for each, value in by_peer.items() if each != peer}
