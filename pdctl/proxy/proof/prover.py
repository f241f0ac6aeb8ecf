"""`pdctl proxy --prove`: runs the canaries that the pairing asks for, and tells routing and /health."""

import asyncio
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic

from pdctl.errors import PdctlError
from pdctl.proxy.context import ProxyContext
from pdctl.proxy.proof import canary
from pdctl.proxy.proof.api import EngineApi
from pdctl.proxy.proof.pairing import Pair, Pairing
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.timeouts import within
from pdctl.tasks import cancel

TICK_SECONDS = 0.5
WATCH_SECONDS = 10.0


@asynccontextmanager
async def proving(context: ProxyContext, *, is_split: bool) -> AsyncIterator[None]:
    def report_crash(task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            context.log.write(f"error: proving has stopped: {''.join(traceback.format_exception(error))}")

    tasks = []
    if context.settings.prove and is_split:
        prover = Prover(context)
        tasks = [asyncio.create_task(prover.run()), asyncio.create_task(prover.watch_loads())]
    for task in tasks:
        task.add_done_callback(report_crash)
    try:
        yield
    finally:
        await cancel(tasks)


class Prover:
    def __init__(self, context: ProxyContext) -> None:
        self._context, self._upstreams = context, context.upstreams
        self._pairing = Pairing(context.settings.prove_interval)
        self._present: dict[Upstream, str] = {}  # each with its model
        self._canaries: dict[Pair, asyncio.Task[None]] = {}
        self._failed_loads: dict[Upstream, float] = {}  # each decode's count, when it was last read
        self._upstreams.is_unproven = True
        self._upstreams.listeners.append(self._follow_table)
        self._follow_table()

    async def run(self) -> None:
        try:
            while not self._context.is_draining:
                for pair in self._pairing.take_due(monotonic()):
                    task = asyncio.create_task(self._prove(pair, self._pairing.is_first(pair)))
                    self._canaries[pair] = task
                    task.add_done_callback(partial(self._forget, pair))
                if running := self._canaries.values():
                    await asyncio.wait(running, timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(TICK_SECONDS)
        finally:
            await cancel(self._canaries.values())

    async def watch_loads(self) -> None:
        """A client's failed load shows a broken pair long before its next canary would."""
        read_at: float = 0
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            # The monitor reads only engines that have had work.
            decodes = [each for each in self._present if each.role == "decode"]
            worked = [each for each in decodes if each.monitor.read_at >= read_at]
            read_at = monotonic()
            await asyncio.gather(*map(self._read_failed_loads, worked))

    def _follow_table(self) -> None:
        """An engine that is out may be restarting, so it loses its partners at once."""
        engines = [each for each in self._upstreams.engines.values() if each.role != "unified"]
        present = {engine: engine.deployment for engine in engines if not engine.health.state.is_out}
        if present == self._present:
            return
        before, self._present, members = self._present, present, self._pairing.members
        for engine, _ in before.items() - present.items():
            self._pairing.remove(engine)
            self._failed_loads.pop(engine, None)
            for pair in [pair for pair in self._canaries if engine in pair]:
                self._canaries.pop(pair).cancel()
                self._pairing.release(pair)
        for engine in present:
            if engine not in members:
                self._pairing.add(engine)
        self._warn_if_no_pair()
        self._report()

    def _warn_if_no_pair(self) -> None:
        """With no canary to fail, nothing else would say why the proxy stays unready."""
        prefills, decodes = (
            {model for engine, model in self._present.items() if engine.role == role}
            for role in ("prefill", "decode")
        )
        if prefills and decodes and prefills.isdisjoint(decodes):
            self._context.log.write(
                f"warning: no pair can be proven: by their /v1/models, prefill serves {sorted(prefills)} "
                f"and decode serves {sorted(decodes)}"
            )

    def _forget(self, pair: Pair, task: "asyncio.Task[None]") -> None:
        if self._canaries.get(pair) is task:
            del self._canaries[pair]
            self._pairing.release(pair)

    async def _prove(self, pair: Pair, crosses_step: bool) -> None:
        (prefill, decode), seconds = pair, self._context.settings.first_token_timeout
        problem = ""
        try:
            await within(seconds, self._run_canary(prefill, decode, crosses_step))
        except PdctlError as error:
            problem = error.message
        except TimeoutError:
            problem = f"it took over {seconds:g} s"
        except Exception:  # without an outcome, the pair would be tried again at once
            self._context.log.write(f"error: {traceback.format_exc()}")
            problem = "the proxy could not run it"
        if self._canaries.get(pair) is not asyncio.current_task():
            return  # an engine went out just as the canary ended
        totals = self._context.metrics.totals
        totals["canaries"] += 1
        if problem:
            totals["failed_canaries"] += 1
            self._failed_loads.pop(decode, None)  # the canary's own are no news
        if self._pairing.record(pair, monotonic(), has_passed=not problem):
            names = f"{prefill.name} and {decode.name}"
            self._context.log.write(
                f"warning: {names} failed the canary, so they get no split requests: {problem}"
                if problem
                else f"{names} passed the canary"
            )
            self._report()

    async def _run_canary(self, prefill: Upstream, decode: Upstream, crosses_step: bool) -> None:
        settings = self._context.settings
        if not decode.cache.capacity:
            await asyncio.wait([decode.monitor.refresh()])
        facts = canary.CanaryFacts(
            max_model_len=min(_context_length(prefill), _context_length(decode)),
            block_size=decode.cache.block_tokens,
            dtype=settings.prove_dtype,
            protocol=settings.connector,
            counts_transfers=settings.prove_ranks > 0 and settings.connector != "mooncake",
            decode_ranks=settings.prove_ranks,
            lease_seconds=settings.lease_seconds,
        )
        sender, receiver = self._api(prefill), self._api(decode)
        step = settings.prove_step_tokens if crosses_step else None
        after = await canary.prove_pair(sender, receiver, facts, step, lambda: decode.usage.requests > 0)
        self._failed_loads.setdefault(decode, after.failed_loads)

    async def _read_failed_loads(self, decode: Upstream) -> None:
        with suppress(PdctlError):  # the health checks see to an engine that does not answer
            count = (await self._api(decode).metrics()).failed_loads
            if decode in self._pairing.members:
                if count > self._failed_loads.get(decode, count):
                    self._pairing.doubt(decode)
                self._failed_loads[decode] = count

    def _api(self, engine: Upstream) -> EngineApi:
        return EngineApi(engine.pool, engine.name, engine.deployment, self._upstreams.own_headers)

    def _report(self) -> None:
        is_proven = self._pairing.has_proven_pair
        self._upstreams.is_unproven &= not is_proven
        self._upstreams.reported_degraded = self._pairing.has_failed_pair or not is_proven


def _context_length(engine: Upstream) -> int:
    tokens = engine.listing.cards.get(engine.deployment, {}).get("max_model_len")
    if not isinstance(tokens, int):
        raise PdctlError(f"{engine.name}'s /v1/models gave no max_model_len; does it want $VLLM_API_KEY?")
    return tokens
