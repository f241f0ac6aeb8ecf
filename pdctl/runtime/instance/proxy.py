"""The proxy's process, and the supervisor's private line to it."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import httpx

from pdctl.plan.result import Plan
from pdctl.proxy.settings import API_KEY_VARIABLE
from pdctl.runtime.instance.failure import Fault
from pdctl.runtime.instance.process import Child
from pdctl.runtime.store.logs import Log
from pdctl.runtime.store.state_file import Record
from pdctl.topology.schema import ProxySpec

_POLL_SECONDS = 0.5
_FROZEN_SECONDS = 5.0
_START_SECONDS = 60.0
_LEAVE_SECONDS = 600.0
_STARTS = 5


class _Process:
    def __init__(self, record: Record, generation: int, log: Log) -> None:
        self.socket = Path(record.scratch or "", f"proxy-{generation}")
        self.child = Child(record.token, self.socket.name, log)
        transport = httpx.AsyncHTTPTransport(uds=str(self.socket), verify=False)
        self.http = httpx.AsyncClient(transport=transport, base_url="http://proxy", timeout=_FROZEN_SECONDS)

    async def call(self, method: str, path: str, body: Any = None) -> httpx.Response:
        return (await self.http.request(method, path, json=body)).raise_for_status()

    async def dismiss(self) -> None:
        """It stops accepting, and ends once its last answer has left."""
        self.child.ask_to_stop()
        deadline = time.monotonic() + _LEAVE_SECONDS
        while not self.child.ending() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await self.end()

    async def end(self) -> None:
        await self.child.end()
        await self.http.aclose()
        self.socket.unlink(missing_ok=True)


class ProxyLink:
    def __init__(
        self, record: Record, listener: int, table: Callable[[], dict[str, Any]], say: Callable[[str], None]
    ) -> None:
        self._record, self._listener, self._table, self._say = record, listener, table, say
        self._log = Log(record.name, "proxy")
        self._generation = 0
        self._lock = asyncio.Lock()
        self._sent: dict[str, Any] | None = None
        self._process: _Process | None = None
        self.state: dict[str, Any] = {}  # the proxy's latest report; empty while it is down

    async def start(self, spec: ProxySpec, plan: Plan) -> None:
        """Start a proxy. One that is running hands over, and finishes its requests first."""
        self._generation += 1
        fresh = _Process(self._record, self._generation, self._log)
        settings = json.dumps({**spec.model_dump(), "connector": plan.transfer.connector})
        argv = ["-m", "pdctl.proxy", "--listen-fd", str(self._listener), "--control", str(fresh.socket)]
        key = {name: os.environ[name] for name in (API_KEY_VARIABLE,) if name in os.environ}
        fresh.child.start(
            [sys.executable, *argv, "--settings", settings], key, plan.proxy.cpus, pass_fds=[self._listener]
        )
        try:
            await self._introduce(fresh)
        except BaseException:
            await fresh.end()
            raise
        old, self._process, self._sent = self._process, fresh, None
        self._config = spec, plan
        self._record.status.proxy.pid = fresh.child.pid
        await self.sync()
        if old:
            await old.dismiss()

    async def sync(self) -> None:
        """Send the engine table if it has changed, and fetch the report. `keep` deals with failures."""
        with suppress(httpx.HTTPError):
            await self._sync()

    async def drain(self) -> None:
        """Refuse new requests, and return when the last one has ended."""
        with suppress(httpx.HTTPError):
            if self._process:
                await self._process.call("POST", "/drain")
                await self._sync()
            while self.state.get("in_flight") or self.state.get("queued"):
                await asyncio.sleep(0.1)
        process, self._process = self._process, None
        if process:
            await process.dismiss()

    async def confirm_health(self, url: str) -> None:
        """As a client would, through the listening socket."""
        try:
            async with httpx.AsyncClient(trust_env=False, verify=False, timeout=_START_SECONDS) as http:
                (await http.get(f"{url}/health")).raise_for_status()
        except httpx.HTTPError as error:
            raise Fault(f"the proxy failed its health check: {error}") from None

    def report_on(self, name: str) -> dict[str, Any]:
        return next((engine for engine in self.state.get("engines", ()) if engine["name"] == name), {})

    async def keep(self) -> NoReturn:
        """Restart the proxy whenever it dies or freezes. Clients wait in the listening socket meanwhile."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            process = self._process
            try:
                await self._sync()
            except httpx.HTTPError as error:
                if process and process is self._process:
                    await asyncio.sleep(0.05)
                    ending = process.child.ending()
                    if ending or isinstance(error, httpx.TimeoutException):
                        await self._restart(process, ending or "is frozen")

    async def _restart(self, dead: _Process, reason: str) -> None:
        self._say(f"The proxy {reason}; restarting it")
        self._process, self.state = None, {}
        await dead.end()
        self._record.status.proxy.restarts += 1
        for attempt in range(1, _STARTS):
            with suppress(Fault):
                return await self.start(*self._config)
            await asyncio.sleep(0.25 * 2**attempt)
        await self.start(*self._config)

    async def _sync(self) -> None:
        async with self._lock:
            if process := self._process:
                if (table := self._table()) != self._sent:
                    await process.call("PUT", "/engines", table)
                    self._sent = table
                self.state = (await process.call("GET", "/state")).json()

    async def _introduce(self, process: _Process) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not (ending := process.child.ending()) and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                await process.call("PUT", "/engines", self._table())
                return
            await asyncio.sleep(0.02)
        await process.child.end()
        last_words = "".join(f"\n  {line}" for line in list(process.child.recent)[-3:])
        raise Fault(f"the proxy {ending or 'hung'} while starting{last_words}")
