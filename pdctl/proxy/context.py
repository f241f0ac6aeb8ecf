"""What all requests share."""

import asyncio
import os
import ssl
from collections.abc import Coroutine
from typing import Any, TypeVar

from pdctl.proxy.activity import Activity
from pdctl.proxy.callers import Caller, callers_of
from pdctl.proxy.credentials import Credentials, tls_context
from pdctl.proxy.limits import unknown_clients
from pdctl.proxy.log import LogWriter
from pdctl.proxy.metrics import ProxyMetrics
from pdctl.proxy.request.keep_alive import KeepAlive
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.routing.admission import Admission
from pdctl.proxy.routing.clients import Clients
from pdctl.proxy.routing.quarantine import Quarantine
from pdctl.proxy.routing.router import Router
from pdctl.proxy.settings import ENGINE_KEY_VARIABLE, Settings
from pdctl.proxy.upstreams.table import UpstreamTable
from pdctl.proxy.usage.recorder import UsageRecorder

Result = TypeVar("Result")


class ProxyContext:
    def __init__(self, settings: Settings, log: LogWriter) -> None:
        self.settings = settings
        self.log = log
        self.upstreams = UpstreamTable(settings, log)
        self.router = Router(self.upstreams, settings)
        self.admission = Admission(self.upstreams, settings)
        self.clients = Clients(settings)
        self.quarantine = Quarantine(log)
        self.metrics = ProxyMetrics(self.upstreams, self.admission, self.quarantine)
        self.usage: UsageRecorder | None = None  # while it serves, if it has a file
        self.in_flight = 0  # with those that are queued
        self.under_way: set[RequestRecord] = set()  # those of them that compute
        self.activity: Activity | None = None  # if there is a control socket to read it from
        self.keep_alive = KeepAlive()
        self.is_draining = False
        self.background_tasks: set[asyncio.Task[Any]] = set()
        self.keys: dict[bytes, Caller] = {}
        self.has_engine_key = False  # else engines get each client's own
        self.tls: ssl.SSLContext | None = None

    def use(self, credentials: Credentials) -> None:
        """The keys hold from the next request on, and the certificate from the next connection."""
        self.tls = tls_context(credentials.certificate) if credentials.certificate else None
        self.keys = callers_of(credentials.keys, self.settings)
        self.upstreams.disk.callers = list(self.keys.values())
        self.clients.use(credentials.keys, self.keys)
        for warning in unknown_clients(self.settings.clients, credentials.keys.values()):
            self.log.write(f"warning: {warning}")
        # Only a warning, so that it never holds up a key's revocation. What is unknown may be a key.
        if unknown := len(set(self.settings.shared_cache or ()) - set(credentials.keys.values())):
            self.log.write(f"warning: no API key has {unknown} of the names in `shared_cache`")
        engine_key = credentials.engine_key or os.environ.get(ENGINE_KEY_VARIABLE, "").strip()
        self.has_engine_key = bool(engine_key)
        own_key = engine_key or os.environ.get("VLLM_API_KEY", "").strip()
        own_key = own_key or next(iter(credentials.keys), "")
        self.upstreams.own_headers = b"authorization: Bearer %b\r\n" % own_key.encode() if own_key else b""

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Runs work that outlives the request which caused it."""
        task = asyncio.create_task(work)
        self.background_tasks.add(task)
        task.add_done_callback(self.background_tasks.discard)
        return task
