"""Refusing a request that kills engines, however often it is sent again.

A death is a strike against every request that was on the engine, and an answer clears a request's
strikes. A request that was alone on the engine at its second strike is refused. One that had company
may be a bystander, so such requests run one at a time, and a third strike then shows which is to blame.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic

from pdctl.proxy.log import LogWriter
from pdctl.proxy.request.body import RequestBody
from pdctl.proxy.routing.admission import overloaded
from pdctl.proxy.wire.errors import QuarantinedError

STRIKES = 2
REFUSAL_SECONDS = 600
MEMORY_SECONDS = 3600  # after the last strike; a large engine takes many minutes to come back
MAX_SUSPECTS = 4096


@dataclass(frozen=True)
class EngineDeath:
    """As one request saw it."""

    engine: str
    request_id: str
    since: float  # when the request arrived or the engine was let in, whichever was later
    was_alone: bool  # no other request was on the engine
    was_isolated: bool  # no other request with two strikes was on any engine


@dataclass(slots=True)
class Suspect:
    strikes: int = 0
    struck_at: float = 0
    refused_until: float = 0


class Quarantine:
    def __init__(self, log: LogWriter) -> None:
        # By fingerprint, the latest strike last. While it is empty, callers have nothing to ask.
        self.suspects: OrderedDict[int, Suspect] = OrderedDict()
        self.convictions = 0
        self._log = log
        self._isolation: asyncio.Future[None] | None = None  # ends with the isolated attempt

    def check(self, body: RequestBody) -> int:
        """Raises if the request is refused, and else returns its strikes."""
        now, suspects = monotonic(), self.suspects
        while suspects and next(iter(suspects.values())).struck_at < now - MEMORY_SECONDS:
            suspects.popitem(last=False)
        suspect = suspects.get(body.fingerprint)
        if suspect and suspect.refused_until > now:
            raise QuarantinedError(max(suspect.refused_until - now, 1))
        return suspect.strikes if suspect else 0

    async def isolate(self, body: RequestBody, timeout: float) -> bool:
        """Waits for its turn if the request needs one. If so, `end_isolation` must follow."""
        deadline = monotonic() + timeout
        while self.check(body) >= STRIKES:
            if self._isolation is None:
                self._isolation = asyncio.get_running_loop().create_future()
                return True
            if not (await asyncio.wait([self._isolation], timeout=deadline - monotonic()))[0]:
                raise overloaded(f"The request did not get its turn within {timeout:g} s.")
        return False

    def end_isolation(self) -> None:
        assert self._isolation
        self._isolation.set_result(None)
        self._isolation = None

    def strike(self, body: RequestBody, death: EngineDeath) -> None:
        suspect, now = self.suspects.setdefault(body.fingerprint, Suspect()), monotonic()
        # Copies of a request see the same death, and engines that die together fail its retries in turn.
        if death.since <= suspect.struck_at and not death.was_isolated:
            return
        suspect.strikes, suspect.struck_at = suspect.strikes + 1, now
        self.suspects.move_to_end(body.fingerprint)
        if suspect.strikes >= STRIKES and (death.was_alone or death.was_isolated):
            self._convict(suspect, death)
        if len(self.suspects) > MAX_SUSPECTS:
            unrefused = (key for key, other in self.suspects.items() if other.refused_until <= now)
            del self.suspects[next(unrefused, next(iter(self.suspects)))]

    def clear(self, body: RequestBody) -> None:
        self.suspects.pop(body.fingerprint, None)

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
