"""`pdctl proxy --prove`: runs the canaries that the policy asks for, and tells routing and /health."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from time import monotonic

from pdctl.errors import PdctlError
from pdctl.proxy.context import ProxyContext
from pdctl.proxy.proof import canary
from pdctl.proxy.proof.api import EngineApi
from pdctl.proxy.proof.policy import PARTNERS, Canary, ProofPolicy
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.timeouts import within
from pdctl.tasks import cancel

TICK_SECONDS = 0.5
WATCH_SECONDS = 10.0
FIRST_RETRY_SECONDS = 5.0
RECHECK_SECONDS = 30.0  # the least between canaries that clients' failed loads prompt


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
        interval = context.settings.prove_interval
        self._policy = ProofPolicy[Upstream](RECHECK_SECONDS, PARTNERS, interval, FIRST_RETRY_SECONDS)
        self._present: dict[Upstream, tuple[str, str]] = {}  # each with its model and its canary group
        self._canaries: dict[Canary[Upstream], asyncio.Task[None]] = {}
        self._failed_loads: dict[Upstream, float] = {}  # each decode's count, when it was last read
        self._upstreams.is_unproven = True
        self._upstreams.listeners.append(self._follow_table)
        self._follow_table()

    async def run(self) -> None:
        try:
            while not self._context.is_draining:
                busy = {engine for each in self._canaries for engine in (each.prefill, each.decode)}
                for due in self._policy.due(monotonic(), busy):
                    self._canaries[due] = asyncio.create_task(self._prove(due))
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
        """An engine that is out or has left DNS may be restarting, so it loses its partners at once."""
        engines = [each for each in self._upstreams.engines.values() if each.role != "unified"]
        present = {each: (each.deployment, each.canary_group) for each in engines if each.health.is_usable}
        if present == self._present:
            return
        before, self._present = self._present, present
        for engine, _ in before.items() - present.items():
            self._policy.remove(engine)
            self._failed_loads.pop(engine, None)
            for running in [each for each in self._canaries if engine in (each.prefill, each.decode)]:
                self._canaries.pop(running).cancel()
        for engine, group in present.items():
            if engine not in self._policy:
                self._policy.add(engine, engine.role, " ".join(group))
        self._warn_if_no_pair()
        self._publish(before | present)

    def _warn_if_no_pair(self) -> None:
        """With no canary to fail, nothing else would say why the proxy stays unready."""
        prefills, decodes = (
            {engine.deployment for engine in self._present if engine.role == role}
            for role in ("prefill", "decode")
        )
        if prefills and decodes and prefills.isdisjoint(decodes):
            self._context.log.write(
                f"warning: no pair can be proven: by their /v1/models, prefill serves {sorted(prefills)} "
                f"and decode serves {sorted(decodes)}"
            )

    async def _prove(self, due: Canary[Upstream]) -> None:
        prefill, decode, seconds = due.prefill, due.decode, self._context.settings.first_token_timeout
        failure = None
        try:
            await within(seconds, self._run_canary(prefill, decode, due.is_first))
        except PdctlError as error:
            failure = error
        except TimeoutError:
            failure = PdctlError(f"it took over {seconds:g} s")
        except Exception:  # without an outcome, the pair would stay busy for ever
            self._context.log.write(f"error: {traceback.format_exc()}")
            failure = PdctlError("the proxy could not run it")
        if self._canaries.get(due) is not asyncio.current_task():
            return  # an engine went out just as the canary ended
        del self._canaries[due]
        totals = self._context.metrics.totals
        totals["canaries"] += 1
        if failure:
            totals["failed_canaries"] += 1
            self._failed_loads.pop(decode, None)  # the canary's own are no news
        if self._policy.record(prefill, decode, failure, monotonic()):
            names = f"{prefill.name} and {decode.name}"
            self._context.log.write(
                f"warning: {names} failed the canary, so they get no split requests: {failure.message}"
                if failure
                else f"{names} passed the canary"
            )
            self._publish([prefill, decode])
        if not failure and prefill.fingerprint != decode.fingerprint and self._upstreams.fingerprints:
            self._upstreams.fingerprints.note_canary(prefill, decode)
            self._upstreams.refresh()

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
            if decode in self._policy:
                if count > self._failed_loads.get(decode, count):
                    self._policy.recheck(decode)
                self._failed_loads[decode] = count

    def _api(self, engine: Upstream) -> EngineApi:
        return EngineApi(engine.pool, engine.name, engine.deployment, self._upstreams.own_headers)

    def _publish(self, changed: Iterable[Upstream]) -> None:
        for engine in changed:
            engine.partners = self._policy.partners(engine) if engine in self._policy else set()
        is_proven = any(engine.partners for engine in self._present)
        self._upstreams.is_unproven &= not is_proven
        self._upstreams.reported_degraded = any(map(self._policy.failures, self._present)) or not is_proven


def _context_length(engine: Upstream) -> int:
    tokens = engine.listing.cards.get(engine.deployment, {}).get("max_model_len")
    if not isinstance(tokens, int):
        raise PdctlError(f"{engine.name}'s /v1/models gave no max_model_len; does it want $VLLM_API_KEY?")
    return tokens
