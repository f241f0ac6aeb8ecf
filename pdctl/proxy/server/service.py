"""The proxy as a running whole: its sockets, its clock and its end."""

import asyncio
import gc
import ipaddress
import resource
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic

import uvloop

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.log import LogWriter
from pdctl.proxy.request.lease import HEAD_START
from pdctl.proxy.server.api import PublicApi
from pdctl.proxy.server.control import ControlApi
from pdctl.proxy.server.cors import with_cors
from pdctl.proxy.settings import API_KEY_VARIABLE, Settings
from pdctl.proxy.shared_counts import SharedCounts
from pdctl.proxy.usage.recorder import UsageRecorder
from pdctl.proxy.wire.server import HttpServer
from pdctl.proxy.wire.tls import TlsAcceptor
from pdctl.units import MIB

BACKLOG = 4096
SWEEP_SECONDS = 0.1
QUIET_SECONDS = 1.0
MAX_OPEN_FILES = 65_536
OWN_FILES = 64


def run(settings: Settings, main: Callable[[ProxyContext, asyncio.Semaphore], Awaitable[None]]) -> None:
    """Runs `main` as this process's work. Each SIGTERM or SIGINT releases its semaphore once."""

    async def start() -> None:
        signals = asyncio.Semaphore(0)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        await main(ProxyContext(settings, log), signals)

    _allow_many_sockets()
    # Requests leave almost no cycles, so frequent collections would only rescan the live streams.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    log = LogWriter()
    try:
        uvloop.run(start())
    finally:
        log.close()


@asynccontextmanager
async def serving(
    context: ProxyContext, listener: socket.socket, control: ControlApi | None = None
) -> AsyncIterator[HttpServer]:
    """Leaving ends the requests that are still under way, each with an error."""
    settings = context.settings
    host = listener.getsockname()[0]
    if not context.keys and not ipaddress.ip_address(host).is_loopback:
        context.log.write(
            f"warning: listening on {host} without an API key, so anyone who can reach it can use the model. "
            f"Set {API_KEY_VARIABLE}, or name a key file."
        )
    # Half of the descriptors are for connections to engines. Requests never fill the clients' half, so an
    # idle connection can always make way for a probe.
    clients = max(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MAX_OPEN_FILES) - OWN_FILES, 20) // 2
    api = PublicApi(context, max_requests=clients * 4 // 5)
    server = HttpServer(api.handle, api.screen, settings.max_body, max_connections=clients)

    def follow_settings() -> None:
        origins = settings.allowed_origins
        server.handle = with_cors(api.handle, origins) if origins else api.handle
        server.max_body, server.body_budget = settings.max_body, settings.body_budget
        server.upload_timeout = settings.upload_timeout
        context.clients.read_limits()

    follow_settings()
    if settings.usage_file:
        context.usage = UsageRecorder(settings.usage_file, context.log, context.metrics.totals)
    if control:
        control.on_settings = follow_settings
    if context.tls:
        listener.listen(BACKLOG)
        server.acceptor = TlsAcceptor(server, listener, lambda: context.tls)
    else:
        server.acceptor = await asyncio.get_running_loop().create_server(
            server, sock=listener, backlog=BACKLOG
        )
    clock = asyncio.create_task(_sweep_forever(context, server))
    try:
        yield server
    finally:
        context.is_draining = True
        await server.close()
        if context.background_tasks:  # releases, above all
            await asyncio.wait(context.background_tasks, timeout=HEAD_START + 1)
        clock.cancel()
        if context.usage:
            context.usage.close()
        await asyncio.to_thread(context.upstreams.disk.close, QUIET_SECONDS)
        context.metrics.save()
        for engine in context.upstreams.engines.values():
            engine.disconnect("the proxy stopped")


@asynccontextmanager
async def controlled(context: ProxyContext, path: str) -> AsyncIterator[ControlApi]:
    control = ControlApi(context)
    context.metrics.shared = SharedCounts(path)
    server = HttpServer(control.handle, lambda request: None, 16 * MIB)
    server.acceptor = await asyncio.get_running_loop().create_unix_server(server, path)
    try:
        yield control
    finally:
        await server.close()


async def drain(context: ProxyContext, server: HttpServer, signals: asyncio.Semaphore) -> None:
    """Refuses new requests, and waits until the others' answers have left, or for another signal."""
    context.is_draining = True
    context.log.write(f"draining: {context.in_flight} requests in flight")
    deadline = monotonic() + context.settings.drain_timeout
    while (context.in_flight or server.has_unsent_data) and monotonic() < deadline and signals.locked():
        await asyncio.sleep(SWEEP_SECONDS)


async def make_way(context: ProxyContext, server: HttpServer, signals: asyncio.Semaphore) -> None:
    """Leaves new connections to a successor on the same socket, and serves its own until they are quiet.

    A signal that follows a drain or another signal means that the supervisor will wait no longer.
    """
    was_drained = context.is_draining
    server.stop_accepting()
    context.metrics.leave_engines_counts()
    context.metrics.save()
    await asyncio.sleep(SWEEP_SECONDS)  # a connection that was just accepted is not listed yet
    while (server.connections or server.handshakes) and not (
        context.in_flight and (was_drained or not signals.locked())
    ):
        server.close_idle(since=monotonic() - QUIET_SECONDS)
        context.metrics.save()
        await asyncio.sleep(SWEEP_SECONDS)


async def _sweep_forever(context: ProxyContext, server: HttpServer) -> None:
    while True:
        # The time before the sleep: if the process was held up, sockets are read before anyone is judged.
        now = monotonic()
        await asyncio.sleep(SWEEP_SECONDS)
        server.sweep(now)
        context.upstreams.sweep(now)
        context.keep_alive.sweep(now, context.settings.stream_keep_alive)
        if context.activity:
            context.activity.sweep(now)
        if context.usage:
            context.usage.sweep(context.under_way, now)


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
