"""The queue. It stands before prefill, so that no KV is computed until decode has room for it."""

import asyncio

from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.table import UpstreamTable
from pdctl.proxy.wire.errors import HttpError

QUEUED_BODIES = 8  # the queue's bytes, in bodies of the largest size


class AdmissionQueue:
    def __init__(self, upstreams: UpstreamTable, settings: Settings) -> None:
        self.active = 0
        self._upstreams = upstreams
        self._settings = settings
        self._capacity = settings.max_active
        self._turns: dict[asyncio.Future[None], None] = {}  # in order of arrival
        self._queued_bytes = 0
        upstreams.listeners.append(self._resize)

    @property
    def queued(self) -> int:
        return len(self._turns)

    def try_enter(self) -> bool:
        if self._turns or self.active >= self._capacity:
            return False
        self.active += 1
        return True

    async def wait(self, size: int) -> None:
        """Queues a request of `size` bytes until it holds a place."""
        settings = self._settings
        if self.queued >= settings.max_queue or self._queued_bytes + size > QUEUED_BODIES * settings.max_body:
            raise overloaded("The queue is full.")
        turn = asyncio.get_running_loop().create_future()
        self._turns[turn] = None
        self._queued_bytes += size
        try:
            await asyncio.wait([turn], timeout=settings.first_token_timeout)
        except asyncio.CancelledError:
            if turn.done():
                self.leave()
            raise
        finally:
            self._turns.pop(turn, None)
            self._queued_bytes -= size
        if not turn.done():
            raise overloaded(f"No engine had room within {settings.first_token_timeout:g} s.")

    def leave(self) -> None:
        self.active -= 1
        if self._turns:
            self._let_in()

    def _resize(self) -> None:
        # With no engine at all, requests still pass, and learn so at once.
        self._capacity = self._settings.max_active * max(self._upstreams.generator_count, 1)
        self._let_in()

    def _let_in(self) -> None:
        while self._turns and self.active < self._capacity:
            turn = next(iter(self._turns))
            del self._turns[turn]
            self.active += 1
            turn.set_result(None)


def overloaded(reason: str) -> HttpError:
    return HttpError(429, f"{reason} Try again later.", b"retry-after: 1\r\n")
