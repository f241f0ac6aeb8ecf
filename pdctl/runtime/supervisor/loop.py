"""A deployment's life, from the first engine's start to the last one's end.

All state belongs to one event loop. Children, probes and commands reach it only as that loop's events.
"""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import NoReturn

import httpx

from pdctl.errors import PdctlError
from pdctl.runtime.handoff import Handoff
from pdctl.runtime.status import DeploymentState, Status
from pdctl.runtime.store import logs
from pdctl.runtime.supervisor.audit import audit
from pdctl.runtime.supervisor.fleet import Fleet
from pdctl.runtime.tasks import cancel, first

_KEPT_EVENTS = 20


class Supervisor:
    def __init__(self, handoff: Handoff) -> None:
        self.record, self.source = handoff.record, handoff.source
        self._log = logs.Log(self.record.name, logs.SUPERVISOR)
        # Engines are plain HTTP on loopback. A call has no deadline: the watchdog ends a frozen engine.
        limits = httpx.Limits(keepalive_expiry=2)
        http = httpx.AsyncClient(timeout=None, trust_env=False, verify=False, limits=limits)
        self.fleet = Fleet(handoff, http, self.say)
        self._serving = False
        self._stop, self._stop_at_once = asyncio.Event(), asyncio.Event()
        self._jobs: set[asyncio.Future[None]] = set()
        self._operation: asyncio.Future[None] | None = None

    async def run(self) -> None:
        status = self.record.status
        try:
            await first(self._live(), self._stopped())
        except PdctlError as error:
            self.say(error.message)
            self.status()
            status.state, status.error, status.fix = "failed", error.message, error.fix
        finally:
            await cancel(self._jobs)
            await self.fleet.stop_all()
            self.say("Stopped")

    def stop(self, *, at_once: bool = False) -> None:
        """Drain, then stop. Asked twice, stop at once."""
        if at_once or self._stop.is_set():
            self._stop_at_once.set()
        self._stop.set()

    async def operate(self, operation: Awaitable[None]) -> None:
        """Run one restart or reload to its end, even if the command that asked for it goes away."""
        self._operation = self._spawn(operation)
        await asyncio.wait([self._operation])
        if self._operation.cancelled():
            raise PdctlError("the deployment was stopped meanwhile")
        self._operation.result()

    def check_operable(self) -> None:
        if not self._serving or self._stop.is_set():
            raise PdctlError(f"{self.record.name} is starting or stopping", "See `pdctl status --watch`.")
        if self._operation and not self._operation.done():
            raise PdctlError("a restart or reload is under way", "Wait for it: `pdctl status --watch`.")

    def say(self, event: str) -> None:
        self._log.write(event.splitlines())
        events = self.record.status.events
        events[:] = [*events, f"{time.strftime('%H:%M:%S')} {event}"][-_KEPT_EVENTS:]

    def status(self) -> Status:
        fleet, status = self.fleet, self.record.status
        if status.state == "failed" or not fleet.members:
            return status
        members, report = fleet.members.values(), fleet.proxy.state
        status.state = self._state()
        status.instances = [member.status for member in members]
        status.max_model_len = fleet.plan.max_model_len
        transfer = status.transfer
        transfer.verified, transfer.ucx_tls = fleet.referee.verified, fleet.plan.transfer.ucx_tls
        transfer.bytes = int(sum(member.metrics.transfer_bytes for member in members))
        if seconds := sum(member.metrics.transfer_seconds for member in members):
            transfer.bytes_per_second = transfer.bytes / seconds
        transfer.failed_loads = int(sum(member.metrics.failed_loads for member in members))
        transfer.fallbacks = report.get("fallbacks", transfer.fallbacks)
        status.proxy.in_flight, status.proxy.queued = report.get("in_flight", 0), report.get("queued", 0)
        status.proxy.min_split_tokens = fleet.min_split_tokens
        return status

    def _state(self) -> DeploymentState:
        if not self._serving:
            return "starting"
        whole = all(member.status.state == "ready" for member in self.fleet.members.values())
        return "ready" if whole and self.fleet.proxy.state and not self._stop.is_set() else "degraded"

    async def _live(self) -> None:
        fleet = self.fleet
        await fleet.start_proxy(fleet.inputs.topology, fleet.plan)
        await first(self._serve(), fleet.proxy.keep())

    async def _serve(self) -> None:
        fleet = self.fleet
        await fleet.start_all()
        try:
            await fleet.prove_all()
        except PdctlError as error:
            if not fleet.plan.transfer.has_fallback:
                raise
            await self._fall_back(error)
        await fleet.proxy.confirm_health(self.record.status.url)
        for member in fleet.members.values():
            fleet.keep(member)
        self._serving = True
        self.say(f"Ready at {self.record.status.url}")
        await first(self._tend(), audit(fleet))

    async def _fall_back(self, error: PdctlError) -> None:
        fleet = self.fleet
        warning = f"the faster transfer failed the canary, so KV goes through a host buffer: {error.message}"
        self.say(warning)
        self.record.status.warnings.append(warning)
        await fleet.stop_all()
        fleet.inputs = replace(fleet.inputs, site=replace(fleet.inputs.site, host_buffer=True))
        fleet.plan = fleet.inputs.plan()
        fleet.hold_ports(fleet.plan)
        await fleet.start_all()
        await fleet.prove_all()

    async def _tend(self) -> NoReturn:
        """Act on the proxy's reports, and keep the record current."""
        fleet, saved = self.fleet, None
        while True:
            fleet.raise_crashes()
            for member in fleet.members.values():
                report = fleet.proxy.report_on(member.name)
                member.has_requests = bool(report.get("in_flight"))
                if (
                    report.get("ejected")
                    and report["epoch"] == member.epoch
                    and member.status.state == "ready"
                ):
                    member.status.state = "proving"
                    self._spawn(fleet.readmit(member, report["reason"]))
            if all(member.status.state == "failed" for member in fleet.members.values()):
                raise next(iter(fleet.members.values())).failures[0]
            states = [(each.name, each.state, each.pid) for each in self.status().instances]
            if states != saved:
                saved = states
                self.record.try_save()
            await asyncio.sleep(0.5)

    async def _stopped(self) -> None:
        await self._stop.wait()
        if self._serving and not self._stop_at_once.is_set():
            self.say("Draining")
            timeout = self.fleet.inputs.topology.supervisor.drain_timeout
            await first(self.fleet.proxy.drain(), asyncio.sleep(timeout), self._told_again())

    async def _told_again(self) -> None:
        await self._stop_at_once.wait()

    def _spawn(self, job: Awaitable[None]) -> "asyncio.Future[None]":
        task = asyncio.ensure_future(job)
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)
        return task
