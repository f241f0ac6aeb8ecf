"""One proxy process, and the supervisor's private line to it."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import httpx

from pdctl.errors import PdctlError
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.messages import EngineReport, EngineTable, ProxyReport
from pdctl.proxy.usage import store
from pdctl.runtime.instance.engine_key import running_key
from pdctl.runtime.instance.process import ProcessTree
from pdctl.runtime.reconciler.actions import ProxyConfig, SendTable
from pdctl.runtime.store.logs import Log
from pdctl.runtime.store.state_file import Record, folder_of

FROZEN_SECONDS = 5.0


class ProxyProcess:
    def __init__(self, generation: int, record: Record, log: Log) -> None:
        self._socket = Path(record.scratch or "", f"proxy-{generation}")
        self._usage_file = folder_of(record.name) / store.FILE_NAME
        self.tree = ProcessTree(record.token, self._socket.name, log)
        # The connection is kept, so it outlasts a cleaner that removes the socket's name.
        limits = httpx.Limits(keepalive_expiry=None)
        transport = httpx.AsyncHTTPTransport(uds=str(self._socket), verify=False, limits=limits)
        self._http = httpx.AsyncClient(transport=transport, base_url="http://proxy", timeout=FROZEN_SECONDS)
        self.table: EngineTable | None = None  # it accepts clients from its first one on
        self._refuses_requests = False
        self._unsent: Credentials | None = None

    def start(self, config: ProxyConfig, listener: int) -> None:
        # Thousands of clients would not fit an argument, so they follow with the first `send`.
        if config.settings.get("clients"):
            config = replace(config, settings={**config.settings, "clients": None})
        options = ["--listen-fd", str(listener), "--control", str(self._socket)]
        settings = {**config.settings, "usage_file": str(self._usage_file)}
        argv = [sys.executable, "-m", "pdctl.proxy", *options, "--settings", json.dumps(settings)]
        self._config, self._unsent = config, config.credentials
        self.tree.start(argv, {}, config.cpus, pass_fds=[listener])

    @property
    def is_listening(self) -> bool:
        return self._socket.exists()

    async def send(self, wanted: SendTable) -> ProxyReport:
        """Tell it what it has not heard yet, and fetch its report."""
        table, refuses_requests = wanted.table, wanted.refuses_requests
        # A dismissed proxy gets new keys too, since it still serves its open connections.
        if wanted.config and wanted.config != self._config:
            await self._call("PUT", "/settings", wanted.config.settings)
            self._config, self._unsent = wanted.config, wanted.config.credentials
        if self._unsent:  # before the table, which lets clients in
            await self._call("PUT", "/credentials", asdict(replace(self._unsent, engine_key=running_key())))
            self._unsent = None
        if refuses_requests and not self._refuses_requests:
            await self._call("POST", "/drain")
            self._refuses_requests = True
        if table != self.table:
            await self._call("PUT", "/engines", asdict(table))
            self.table = table
        report = await self._call("GET", "/state")
        return ProxyReport(**{**report, "engines": tuple(EngineReport(**each) for each in report["engines"])})

    async def stop(self) -> None:
        await self.tree.end()
        await self._http.aclose()
        self._socket.unlink(missing_ok=True)

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        return (await self._http.request(method, path, json=body)).raise_for_status().json()


async def check_health(url: str, seconds: float) -> None:
    """As a client would, through the listening socket."""
    try:
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=seconds) as http:
            (await http.get(f"{url}/health")).raise_for_status()
    except httpx.HTTPError as error:
        raise PdctlError(f"the proxy failed its health check: {error}") from None
