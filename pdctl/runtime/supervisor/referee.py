"""Whether a failed canary is the pair's fault, and not that of clients or of an engine that died."""

import asyncio
import time

from pdctl.errors import PdctlError
from pdctl.plan.result import Plan
from pdctl.runtime.instance import canary
from pdctl.runtime.instance.engine import Member

_UNCLEAR_WEIGHT = 0.25  # of an attempt
_CANARY_ATTEMPTS = 2  # under load, another request's failed load can be taken for the canary's
VERDICT_SECONDS = 1.0  # for an engine's own watch to find that it died, which says more than a failed call


class Referee:
    def __init__(self) -> None:
        self.verified = False  # the latest verdict
        self._proving = asyncio.Lock()

    async def check(
        self, prefill: Member, decode: Member, plan: Plan, lease_seconds: float
    ) -> PdctlError | None:
        """The canary's complaint. None where an engine failed meanwhile, which its keeper handles."""
        lives = prefill.child, decode.child
        attempts: float = _CANARY_ATTEMPTS
        while attempts > 0:
            try:
                async with self._proving:
                    began = time.monotonic()
                    await canary.prove_pair(prefill.api, decode.api, plan)
                decode.metrics = await decode.api.metrics()
            except PdctlError as error:
                complaint = error
            else:
                self.verified = True
                return None
            # A canary that queued behind clients until its lease ended says nothing about the pair.
            was_late = time.monotonic() - began > lease_seconds
            if not (was_late and decode.has_requests):
                attempts -= _UNCLEAR_WEIGHT if isinstance(complaint, canary.UnclearError) else 1
            await asyncio.sleep(VERDICT_SECONDS)
            states = {prefill.status.state, decode.status.state}
            if lives != (prefill.child, decode.child) or not states <= {"ready", "proving"}:
                return None
        self.verified = False
        return complaint
