"""Which pairs of engines may split requests, and which canary runs next. It reads no clock and does no I/O.

Proving every pair would cost the square of a cluster's size. So each engine is tried with only a few
peers, and requests are split between just those.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil, inf

from pdctl.proxy.upstreams.table import Upstream

PARTNERS = 8  # for each engine of the larger role
FIRST_RETRY_SECONDS = 5.0  # each wait after that is as long as the failure has lasted
DOUBT_SECONDS = 30.0  # the least between two canaries of a pair that clients' failed loads prompt

Pair = tuple[Upstream, Upstream]  # a prefill and a decode


@dataclass
class Proof:
    """The outcome of a pair's latest canary."""

    ended_at: float
    failing_since: float | None
    due_at: float = inf  # set when something has called it into question


@dataclass
class _Member:
    proofs: dict[Upstream, Proof] = field(default_factory=dict)  # by peer
    partners: set[Upstream] = field(default_factory=set)  # the peers that it passed with
    check_at: float = inf
    is_busy: bool = False  # in a canary; a decode's counters can't tell two apart
    has_passed: bool = False


class Pairing:
    def __init__(self, interval: float) -> None:
        self.members: dict[Upstream, _Member] = {}
        self._interval = interval

    @property
    def has_proven_pair(self) -> bool:
        return any(member.partners for member in self.members.values())

    @property
    def has_failed_pair(self) -> bool:
        return any(len(member.partners) < len(member.proofs) for member in self.members.values())

    def add(self, engine: Upstream) -> None:
        member = self.members[engine] = _Member()
        engine.partners = member.partners

    def remove(self, engine: Upstream) -> None:
        """What was proven of it no longer holds, since it may come back as a new process."""
        member = self.members.pop(engine)
        for peer in member.proofs:
            del self.members[peer].proofs[engine]
            self.members[peer].partners.discard(engine)
        member.partners.clear()

    def is_first(self, pair: Pair) -> bool:
        """Whether one of its engines has yet to pass a canary."""
        return not all(self.members[engine].has_passed for engine in pair)

    def take_due(self, now: float) -> Iterator[Pair]:
        """The canaries to start, the neediest engine's first. `release` must follow for each."""
        active = [engine for engine in self.members if not engine.draining]
        sizes = Counter((engine.deployment, engine.role) for engine in active)
        wanted = {engine: _quota(sizes, engine) - len(self.members[engine].proofs) for engine in active}
        for engine in sorted(active, key=lambda each: len(self.members[each].partners)):
            if not self.members[engine].is_busy and (peer := self._next_peer(engine, wanted, now)):
                self.members[engine].is_busy = self.members[peer].is_busy = True
                yield (engine, peer) if engine.role == "prefill" else (peer, engine)

    def release(self, pair: Pair) -> None:
        for engine in pair:
            if member := self.members.get(engine):
                member.is_busy = False

    def record(self, pair: Pair, now: float, *, has_passed: bool) -> bool:
        """Returns whether this is news: the pair's first outcome, or another than its last."""
        last = self.members[pair[0]].proofs.get(pair[1])
        has_turned = last is not None and (last.failing_since is None) != has_passed
        failing_since = None if has_passed else last.failing_since if last and not has_turned else now
        proof = Proof(now, failing_since)
        for engine, peer in (pair, pair[::-1]):
            member = self.members[engine]
            if has_turned:  # whatever broke or was mended may be in either engine
                for other in member.proofs.values():
                    if (other.failing_since is None) != has_passed:
                        other.due_at = now
            member.proofs[peer] = proof
            member.has_passed |= has_passed
            (member.partners.add if has_passed else member.partners.discard)(peer)
            failures = [
                each.failing_since for each in member.proofs.values() if each.failing_since is not None
            ]
            wait = max(FIRST_RETRY_SECONDS, now - min(failures)) if failures else inf
            # Without a partner it keeps its own turn, at which it tries a new peer.
            own_turn = member.check_at if not member.partners and member.check_at > now else inf
            member.check_at = min(now + min(wait, self._interval), own_turn)
        return last is None or has_turned

    def doubt(self, engine: Upstream) -> None:
        """Its proven pairs are tried again soon, and keep their traffic until then."""
        member = self.members[engine]
        for peer in member.partners:
            proof = member.proofs[peer]
            proof.due_at = min(proof.due_at, proof.ended_at + DOUBT_SECONDS)

    def _next_peer(self, engine: Upstream, wanted: dict[Upstream, int], now: float) -> Upstream | None:
        """`wanted` is how many more peers each engine should be tried with."""
        member, proofs = self.members[engine], self.members[engine].proofs

        def is_free(peer: Upstream) -> bool:
            return peer in wanted and not self.members[peer].is_busy

        if doubted := [peer for peer, proof in proofs.items() if proof.due_at <= now and is_free(peer)]:
            return doubted[0]
        is_due = now >= member.check_at
        if wanted[engine] > 0 or (is_due and not member.partners):
            untried = [peer for peer in wanted if _may_pair(engine, peer) and peer not in proofs]
            # Once it has a partner, it waits for a peer that lacks one too, which halves the canaries.
            lacking = [peer for peer in untried if wanted[peer] > 0] if member.partners else []
            if free := list(filter(is_free, lacking or untried)):
                return max(free, key=wanted.__getitem__)
        if not is_due:
            return None

        def turn(peer: Upstream) -> float:
            proof = proofs[peer]
            return proof.ended_at + (self._interval if proof.failing_since is None else 0)

        oldest = min((peer for peer in proofs if peer in wanted), key=turn, default=None)
        return oldest if oldest and is_free(oldest) else None


def _may_pair(engine: Upstream, peer: Upstream) -> bool:
    return peer.role != engine.role and peer.deployment == engine.deployment


def _quota(sizes: Counter[tuple[str, str]], engine: Upstream) -> int:
    """An engine of the smaller role has more, so that all of a role get an equal share of the traffic."""
    own = sizes[engine.deployment, engine.role]
    peers = sizes[engine.deployment, "decode" if engine.role == "prefill" else "prefill"]
    return min(peers, ceil(PARTNERS * max(1, peers / own)))
