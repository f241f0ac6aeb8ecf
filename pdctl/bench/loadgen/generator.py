"""The open-loop load generator: each request leaves at its time, whatever became of the earlier ones.

Only a conversation's later turns wait, each for the answer before it.
"""

import asyncio
import gc
import os
import resource
import signal
import sys
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, repeat
from time import monotonic, perf_counter

import uvloop

from pdctl.bench.loadgen.client import StreamClient
from pdctl.bench.loadgen.request import BenchRequest, Recording, RequestOutcome
from pdctl.bench.loadgen.server import BenchServer, BodyMaker
from pdctl.bench.progress import QUIET, BenchProgress

TICK_SECONDS = 0.02
STALL_SECONDS = 0.01  # a tick that is later than this counts as a stall
BURST_SECONDS = 0.002
UNFINISHED = "not finished when the run's time was up"
CUT_OFF = "not sent, because an earlier turn of its conversation failed"


@dataclass(frozen=True)
class Sending:
    max_concurrency: int | None = None
    timeout: float = 600  # a request fails after so many seconds of silence
    time_limit: float | None = None  # what is unfinished so many seconds into the run fails
    ignore_eos: bool = True
    prefix_cache: bool = False  # the user's own prompts may hit one another's cache


PLAIN = Sending()


class _Generator:
    def __init__(self, server: BenchServer, sending: Sending, progress: BenchProgress) -> None:
        self._sending = sending
        self._progress = progress
        self._client = StreamClient(server, sending.timeout)
        self._bodies = BodyMaker(server, ignore_eos=sending.ignore_eos, prefix_cache=sending.prefix_cache)
        self._slots = asyncio.Semaphore(sending.max_concurrency or sys.maxsize)
        self._conversations: list[list[RequestOutcome]] = []  # a lone request is a conversation of one turn
        self._in_flight: set[asyncio.Task[None]] = set()
        self._send_lags: list[float] = []
        self._stalled = 0.0
        self._held_until = -1.0  # when the concurrency cap last let go, in seconds into the run
        self._interrupted = False

    async def run(self, requests: Sequence[BenchRequest]) -> Recording:
        started = perf_counter()
        launching = asyncio.create_task(self._launch(requests, started))
        watching = asyncio.create_task(self._tick())
        with self._stopping_on_ctrl_c(launching):
            await asyncio.wait([launching], timeout=self._sending.time_limit)
        duration = perf_counter() - started
        if launching.done() and not launching.cancelled():
            launching.result()
        tasks = [launching, watching, *self._in_flight]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._client.pool.abort("the run is over")

        outcomes: list[RequestOutcome] = []
        for request, sent in zip(requests, chain(self._conversations, repeat([])), strict=False):
            # Unsent turns count as failures, or a server would gain by ending conversations early.
            error = CUT_OFF if sent and sent[-1].error not in ("", UNFINISHED) else UNFINISHED
            unsent = request.turns[len(sent) :]
            outcomes += [*sent, *(RequestOutcome(turn, started + duration, error=error) for turn in unsent)]
        abandoned = 0
        if self._interrupted:
            abandoned = sum(sent[-1].error == UNFINISHED for sent in self._conversations if sent)
            outcomes = [outcome for outcome in outcomes if outcome.error != UNFINISHED]
        lags = tuple(self._send_lags)
        return Recording(
            tuple(outcomes), started, duration, lags, self._stalled, self._interrupted, abandoned
        )

    async def _launch(self, requests: Sequence[BenchRequest], started: float) -> None:
        previous, woke = 0.0, started
        for request in requests:
            due, now = started + request.at, perf_counter()
            # Overdue requests leave together, since a busy loop's turn can outlast the gap between two.
            # Even a sleep of 0 lets replies be stamped in the middle of a long burst.
            if due > now or now - woke > BURST_SECONDS:
                await asyncio.sleep(max(0.0, due - now))
                woke = perf_counter()
            # Requests of one instant can only leave in turn, and a wait for a slot is the user's wish.
            if request.at > previous and due > started + self._held_until:
                self._send_lags.append(max(0.0, perf_counter() - due))
            previous = request.at
            held = self._slots.locked()
            await self._slots.acquire()
            if held:
                self._held_until = perf_counter() - started
            waited = perf_counter() - due if request.at <= self._held_until else 0.0
            self._conversations.append([])
            task = asyncio.create_task(self._converse(request, waited, self._conversations[-1]))
            self._in_flight.add(task)
            task.add_done_callback(self._ended)
        if self._in_flight:
            await asyncio.wait(self._in_flight)

    async def _converse(self, first: BenchRequest, waited: float, sent: list[RequestOutcome]) -> None:
        """Later turns are text, as a client's are: few servers tell the token ids of their answers."""
        transcript: list[str] = []
        for turn in first.turns:
            if sent:
                await asyncio.sleep(turn.think_time)
            outcome = RequestOutcome(turn, perf_counter(), 0.0 if sent else waited, array("d"))
            sent.append(outcome)
            try:
                if first.later_turns:
                    outcome.answer = []
                    transcript.append(self._bodies.message(turn))
                    await self._client.send(self._bodies.turn_body(turn, transcript), outcome)
                    transcript.append("".join(outcome.answer))
                else:
                    await self._client.send(self._bodies.body(turn), outcome)
            except asyncio.CancelledError:
                outcome.error = UNFINISHED
                raise
            except Exception as error:
                outcome.error = f"could not be sent: {error}"
            outcome.answer = None
            self._progress.advance()
            if outcome.error:
                return

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._in_flight.remove(task)
        self._slots.release()

    async def _tick(self) -> None:
        """Enforces the time-outs, and measures this process's own delay."""
        while True:
            due, before = perf_counter() + TICK_SECONDS, monotonic()
            await asyncio.sleep(TICK_SECONDS)
            self._client.pool.sweep(before)  # after a stall, sockets are read before any is judged silent
            if (late := perf_counter() - due) > STALL_SECONDS:
                self._stalled += late

    @contextmanager
    def _stopping_on_ctrl_c(self, launching: "asyncio.Task[None]") -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def stop(*_: object) -> None:
            self._interrupted = True
            launching.get_loop().call_soon_threadsafe(launching.cancel)

        before = signal.signal(signal.SIGINT, stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def generate(
    server: BenchServer,
    requests: Sequence[BenchRequest],
    sending: Sending = PLAIN,
    progress: BenchProgress = QUIET,
) -> Recording:
    """Sends `requests`, which are in order of time. Ctrl-C ends the run and keeps what has finished."""

    # Each stream is an open file, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as undo:
        if server.deployment:
            # An OpenMP team waits for its slowest thread, so sharing one of its cores slows all of them.
            allowed = os.sched_getaffinity(0)
            taken = {cpu for instance in server.deployment.instances for cpu in instance.cpus}
            os.sched_setaffinity(0, allowed - taken or allowed)
            undo.callback(os.sched_setaffinity, 0, allowed)
        # A full garbage collection walks every imported module, and would show as a gap in all streams.
        gc.freeze()
        undo.callback(gc.unfreeze)
        return uvloop.run(_Generator(server, sending, progress).run(requests))


def try_out(
    server: BenchServer, requests: Sequence[BenchRequest], sending: Sending = PLAIN
) -> tuple[RequestOutcome, ...]:
    """For probes and warm-up, where Ctrl-C has no results to keep."""
    recording = generate(server, requests, sending)
    if recording.interrupted:
        raise KeyboardInterrupt
    return recording.outcomes
