"""Carry out the reconciler's actions on proxies. Every living one gets each table, and is reported on."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

import httpx

from pdctl.errors import PdctlError
from pdctl.proxy.messages import ProxyReport
from pdctl.runtime.instance.proxy import FROZEN_SECONDS, ProxyProcess
from pdctl.runtime.reconciler import actions, events
from pdctl.runtime.store.logs import Log
from pdctl.runtime.store.state_file import Record
from pdctl.runtime.system.storage import ensure_scratch

START_SECONDS = 300.0  # it takes under a second, unless engines' imports have the disk


class Proxies:
    def __init__(self, record: Record, listener: int, post: Callable[[events.Event], None]) -> None:
        self._record, self._listener, self._post = record, listener, post
        self._log = Log(record.name, "proxy")
        self._lock = asyncio.Lock()
        self._heard_at: dict[int, float] = {}  # by generation, for those that have not failed
        self.processes: dict[int, ProxyProcess] = {}
        self.wanted: actions.SendTable | None = None

    async def start(self, action: actions.StartProxy) -> None:
        generation, process = action.generation, ProxyProcess(action.generation, self._record, self._log)
        try:
            ensure_scratch(self._record)
            process.start(action.config, self._listener)
        except PdctlError as error:
            self._post(events.ProcessFailed(generation, error))
            return
        self.processes[generation], self._heard_at[generation] = process, time.monotonic()
        while generation in self._heard_at and process.table is None:
            await asyncio.sleep(0.05)
            if process.is_listening:  # else the regular poll finds out why not
                await self.sync()
        if generation in self._heard_at:
            self._post(events.ProcessStarted(generation))

    async def dismiss(self, generation: int) -> None:
        await self.sync()
        if process := self.processes.get(generation):
            process.tree.ask_to_stop()

    async def stop(self, generation: int) -> None:
        self._heard_at.pop(generation, None)
        if process := self.processes.pop(generation, None):
            await process.stop()
        self._post(events.ProcessStopped(generation))

    async def sync(self) -> None:
        """Posts a report unless a proxy that takes clients may have missed the table."""
        async with self._lock:
            if sent := self.wanted:
                reports = [await self._ask(generation, sent) for generation in sorted(self._heard_at)]
                if None not in reports:
                    self._post(events.ProxiesReported(sent, _sum(list(filter(None, reports)))))

    async def _ask(self, generation: int, sent: actions.SendTable) -> ProxyReport | None:
        process = self.processes.get(generation)
        if process is None:
            return ProxyReport()
        try:
            report = await process.send(sent)
        except (httpx.HTTPError, RuntimeError):  # the second if it was stopped meanwhile
            report = None
        if generation not in self._heard_at:
            return None
        if report:
            self._heard_at[generation] = time.monotonic()
            return report
        is_starting, silent = process.table is None, time.monotonic() - self._heard_at[generation]
        ending = process.tree.ending()
        if ending or silent >= (START_SECONDS if is_starting else FROZEN_SECONDS):
            del self._heard_at[generation]
            message = f"the proxy {ending or 'is frozen'}"
            if is_starting:
                message += " while starting" + "".join(
                    f"\n  {line}" for line in list(process.tree.recent)[-3:]
                )
            self._post(events.ProcessFailed(generation, PdctlError(message)))
        return ProxyReport() if is_starting else None


def _sum(reports: list[ProxyReport]) -> ProxyReport:
    """The newest proxy comes last. What the earlier ones think of an engine no longer counts."""
    earlier = [replace(engine, ejected=False) for report in reports[:-1] for engine in report.engines]
    return ProxyReport(
        in_flight=sum(report.in_flight for report in reports),
        queued=sum(report.queued for report in reports),
        missing_handles=sum(report.missing_handles for report in reports),
        fallbacks=sum(report.fallbacks for report in reports),
        engines=(*earlier, *(reports[-1].engines if reports else ())),
    )
