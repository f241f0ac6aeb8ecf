"""The supervisor's job, for a proxy that runs alone: find the engines, and keep checking on them."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.discovery import DiscoveryTarget, Resolver
from pdctl.proxy.upstreams.evidence import Fingerprints, read_kv_settings
from pdctl.proxy.upstreams.health import Admitted, Drained, Ejected
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError, UpstreamError, UpstreamFault

# Together under 5 s, the time within which the proxy's /health has to follow the engines'.
INTERVAL_SECONDS = 1.0
HEALTH_SECONDS = 3.0
TRIAL_SECONDS = 30
SILENCES_TO_GIVE_UP = 3  # after so many, requests in flight move on without waiting for their deadlines


class HealthChecker:
    def __init__(self, context: ProxyContext, targets: Sequence[DiscoveryTarget], resolve: Resolver) -> None:
        self._context = context
        self._upstreams = context.upstreams
        self._upstreams.fingerprints = Fingerprints()
        self._resolve = resolve
        self._hosts: dict[DiscoveryTarget, list[str] | None] = dict.fromkeys(targets)
        self._failing: set[DiscoveryTarget] = set()
        self._engines: dict[tuple[str, str], Upstream] = {}  # by role and URL
        self._checkers: dict[Upstream, asyncio.Task[None]] = {}
        self._serials: Counter[str] = Counter()

    async def follow(self) -> None:
        try:
            while True:
                await asyncio.sleep(INTERVAL_SECONDS)
                await self.update()
        finally:
            for checker in self._checkers.values():
                checker.cancel()

    async def update(self) -> None:
        """Makes the table match the targets. An engine that has left DNS finishes its requests first."""
        await asyncio.gather(*map(self._look_up, self._hosts))
        wanted = [
            (target.role, target.url(host)) for target, hosts in self._hosts.items() for host in hosts or ()
        ]
        listed = dict.fromkeys(wanted)
        is_changed = False
        for key, engine in list(self._engines.items()):
            is_changed |= self._upstreams.apply(engine, Drained(key not in listed))
            if key not in listed and not engine.usage.holds:
                self._forget(key)
                is_changed = True
        if is_changed:
            self._upstreams.refresh()
        if newcomers := [self._create(*key) for key in listed if key not in self._engines]:
            await self._welcome(newcomers)

    async def _look_up(self, target: DiscoveryTarget) -> None:
        try:
            hosts = await self._resolve(target.host) if target.is_dns else [target.host]
        except OSError as error:
            if target not in self._failing:
                self._context.log.write(
                    f"warning: cannot look up {target.host}, so its engines stay: {error}"
                )
            self._failing.add(target)
            return
        if not hosts and self._hosts[target] != []:
            self._context.log.write(f"warning: {target.host} has no addresses")
        self._failing.discard(target)
        self._hosts[target] = hosts

    def _create(self, role: str, url: str) -> Upstream:
        # Named by number, since /metrics shows names and must not show addresses.
        self._serials[role] += 1
        return Upstream(f"{role}-{self._serials[role] - 1}", role, url, self._context.settings.connector)

    async def _welcome(self, engines: list[Upstream]) -> None:
        checks = asyncio.gather(*map(self._meet, engines))
        # The table's sweep enforces deadlines, and these engines are not in the table yet.
        while not (await asyncio.wait([checks], timeout=0.1))[0]:
            for engine in engines:
                engine.pool.sweep(monotonic())
        for engine, problem in zip(engines, checks.result(), strict=True):
            self._upstreams.add(engine, str(problem or ""))
            self._engines[engine.role, engine.url] = engine
            self._checkers[engine] = asyncio.create_task(self._keep_checking(engine))
            self._context.log.write(
                f"{engine.name} is {engine.url}" + (f", and is out: {problem}" if problem else "")
            )
        self._upstreams.refresh()

    def _forget(self, key: tuple[str, str]) -> None:
        engine = self._engines.pop(key)
        self._checkers.pop(engine).cancel()
        self._upstreams.remove(engine)
        del self._upstreams.prompt_tokens[engine.name, engine.role]  # its name is never used again
        self._context.log.write(f"{engine.name} has left")

    async def _keep_checking(self, engine: Upstream) -> None:
        silences = 0
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            began = monotonic()
            problem = await self._check(engine)
            is_slow = problem is not None and monotonic() - began > HEALTH_SECONDS / 2
            if is_slow and engine.pool.heard > began + HEALTH_SECONDS / 2:
                continue  # too busy to answer, but its streams flow
            silences = silences + 1 if is_slow else 0
            if problem:
                ejected = Ejected(f"its health check failed: {problem}", may_return=is_slow)
                self._upstreams.report(engine, ejected)
                if silences >= SILENCES_TO_GIVE_UP and self._upstreams.can_serve:
                    engine.pool.abort("it stopped answering")
            elif engine.health.state.is_out:
                timeout = min(self._context.settings.first_token_timeout, TRIAL_SECONDS)
                if not engine.health.state.needs_trial or await probes.passes_trial(engine, timeout):
                    await self._identify(engine)  # it may have restarted with another model
                    self._upstreams.report(engine, Admitted())

    async def _meet(self, engine: Upstream) -> UpstreamError | None:
        problem = await self._check(engine)
        if not problem:
            await self._identify(engine)
        return problem

    async def _identify(self, engine: Upstream) -> None:
        if engine.role != "unified":
            engine.kv_settings = await read_kv_settings(engine.url, self._upstreams.own_headers)
        await self._upstreams.read_listing_anew(engine)

    async def _check(self, engine: Upstream) -> UpstreamError | None:
        with suppress(HttpError):  # our own shortage of sockets says nothing about the engine
            try:
                status = (await engine.pool.request(b"GET /health", b"", b"", HEALTH_SECONDS)).status
            except UpstreamError as error:
                return error
            if status >= 500:
                return UpstreamError(UpstreamFault.ERROR, f"it answered with status {status}")
        return None
