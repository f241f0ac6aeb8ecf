"""Refusing a request that kills engines, however often it is sent again.

A death is a strike against every request that was on the engine, and an answer clears a request's
strikes. A request that was alone on the engine at its second strike is refused. One that had company
may be a bystander, so such requests take turns, and a third strike then shows which is to blame.
Most requests that kill do so before their first token. A stream's first turn therefore ends there.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import orjson

from pdctl.proxy.log import LogWriter
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.routing.admission import overloaded
from pdctl.proxy.wire.errors import QuarantinedError

STRIKES = 2
REFUSAL_SECONDS = 600
MEMORY_SECONDS = 3600  # after the last strike; a large engine takes many minutes to come back
MAX_SUSPECTS = 4096
# The fingerprint leaves these out, since clients vary them. But the engine's core reads them, and may die.
_RISKY_FIELDS = ("seed", "priority")


@dataclass(frozen=True)
class EngineDeath:
    """As one request saw it."""

    engine: str
    request_id: str
    since: float  # when the request arrived or the engine was let in, whichever was later
    was_alone: bool  # no other request was on the engine
    was_isolated: bool  # it had the turn
    had_begun: bool = False  # it had given a token


@dataclass(slots=True)
class Suspect:
    fields: set[bytes]  # the risky ones that it had at every strike, with their values
    strikes: int = 0
    struck_at: float = 0
    refused_until: float = 0
    has_begun: bool = False  # before some strike


class Quarantine:
    def __init__(self, log: LogWriter) -> None:
        # By fingerprint, the latest strike last. While it is empty, callers have nothing to ask.
        self.suspects: OrderedDict[int, Suspect] = OrderedDict()
        self.convictions = 0
        self._log = log
        self._turn: asyncio.Future[None] | None = None

    def check(self, body: RequestBody) -> int:
        """Raises if the request is refused, and else returns its strikes."""
        now, suspects = monotonic(), self.suspects
        while suspects and next(iter(suspects.values())).struck_at < now - MEMORY_SECONDS:
            suspects.popitem(last=False)
        suspect = self._find(body)
        if suspect and suspect.refused_until > now:
            raise QuarantinedError(max(suspect.refused_until - now, 1))
        return suspect.strikes if suspect else 0

    async def isolate(self, body: RequestBody, timeout: float) -> Callable[[], object] | None:
        """Waits for its turn if the request needs one, and then returns what ends the turn."""
        deadline = monotonic() + timeout
        while self.check(body) >= STRIKES:
            if self._turn is None or self._turn.done():
                self._turn = asyncio.get_running_loop().create_future()
                return self._turn.cancel
            if not (await asyncio.wait([self._turn], timeout=deadline - monotonic()))[0]:
                raise overloaded(f"The request did not get its turn within {timeout:g} s.")
        return None

    def strike(self, body: RequestBody, death: EngineDeath) -> None:
        fields, now = _risky_fields(body), monotonic()
        suspect = self.suspects.setdefault(body.fingerprint, Suspect(fields))
        # Copies of a request see the same death, and engines that die together fail its retries in turn.
        if death.since <= suspect.struck_at and not death.was_isolated:
            return
        # Streams whose turns are over may still run. So a short turn convicts only one that never began.
        is_proven = death.was_isolated and (suspect.strikes > STRIKES or not suspect.has_begun)
        suspect.strikes, suspect.struck_at = suspect.strikes + 1, now
        suspect.fields &= fields
        suspect.has_begun |= death.had_begun
        self.suspects.move_to_end(body.fingerprint)
        if suspect.strikes >= STRIKES and (death.was_alone or is_proven):
            self._convict(suspect, death)
        if len(self.suspects) > MAX_SUSPECTS:
            unrefused = (key for key, other in self.suspects.items() if other.refused_until <= now)
            del self.suspects[next(unrefused, next(iter(self.suspects)))]

    def clear(self, body: RequestBody) -> None:
        if self._find(body):
            del self.suspects[body.fingerprint]

    def _find(self, body: RequestBody) -> Suspect | None:
        suspect = self.suspects.get(body.fingerprint)
        return suspect if suspect and suspect.fields <= _risky_fields(body) else None

    def _convict(self, culprit: Suspect, death: EngineDeath) -> None:
        culprit.refused_until = culprit.struck_at + REFUSAL_SECONDS
        self.convictions += 1
        self._log.write(
            f"warning: request {death.request_id} is quarantined for {REFUSAL_SECONDS} s: engines died "
            f"{culprit.strikes} times while they ran it, most recently {death.engine}"
        )
        for suspect in self.suspects.values():  # the deaths are explained, so bystanders need not queue
            if not suspect.refused_until:
                suspect.strikes = min(suspect.strikes, STRIKES - 1)


def _risky_fields(body: RequestBody) -> set[bytes]:
    values = ((name, body.document.get(name)) for name in _RISKY_FIELDS)
    return {orjson.dumps(pair) for pair in values if pair[1] is not None}
