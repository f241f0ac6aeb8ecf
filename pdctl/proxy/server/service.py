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
from pdctl.proxy.settings import API_KEY_VARIABLE, Settings
from pdctl.proxy.wire.server import HttpServer
from pdctl.units import MIB

BACKLOG = 4096
SWEEP_SECONDS = 0.1
QUIET_SECONDS = 1.0
MAX_OPEN_FILES = 65_536


def run(settings: Settings, main: Callable[[ProxyContext, asyncio.Event], Awaitable[None]]) -> None:
    """Runs `main` as this process's work. Its event is set by SIGTERM and SIGINT."""

    async def start() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await main(ProxyContext(settings, log), stop)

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
    context: ProxyContext, listener: socket.socket, api_key: str | None, *, has_successor: bool = False
) -> AsyncIterator[HttpServer]:
    """A successor accepts on the same socket, so leaving then refuses nobody and cuts no request."""
    settings = context.settings
    host = listener.getsockname()[0]
    if not api_key and not ipaddress.ip_address(host).is_loopback:
        context.log.write(
            f"warning: listening on {host} without an API key, so anyone who can reach it can use the model. "
            f"Set {API_KEY_VARIABLE}, or name a key file."
        )
    api = PublicApi(context, api_key)
    server = HttpServer(api.handle, api.screen, settings.max_body, settings.upload_timeout)
    acceptor = await asyncio.get_running_loop().create_server(server, sock=listener, backlog=BACKLOG)
    clock = asyncio.create_task(_sweep_forever(context, server))
    try:
        yield server
    finally:
        acceptor.close()
        if has_successor:
            await _see_clients_out(context, server)
        context.is_draining = True
        await server.close()
        if context.background_tasks:  # releases, above all
            await asyncio.wait(context.background_tasks, timeout=HEAD_START + 1)
        clock.cancel()
        for engine in context.upstreams.engines.values():
            engine.pool.abort("the proxy stopped")


@asynccontextmanager
async def controlled(context: ProxyContext, path: str) -> AsyncIterator[ControlApi]:
    control = ControlApi(context)
    server = HttpServer(control.handle, lambda request: None, 16 * MIB)
    acceptor = await asyncio.get_running_loop().create_unix_server(server, path)
    try:
        yield control
    finally:
        acceptor.close()
        await server.close()


async def drain(context: ProxyContext, server: HttpServer, impatience: asyncio.Event) -> None:
    """Refuses new requests, and waits until the others' answers have left the process."""
    context.is_draining = True
    context.log.write(f"draining: {context.in_flight} requests in flight")
    deadline = monotonic() + context.settings.drain_timeout
    while (
        (context.in_flight or server.has_unsent_data) and monotonic() < deadline and not impatience.is_set()
    ):
        await asyncio.sleep(SWEEP_SECONDS)


async def _see_clients_out(context: ProxyContext, server: HttpServer) -> None:
    """A busy client is told to reconnect with its next answer: hanging up on it would race its request."""
    server.keeps_alive = False
    await asyncio.sleep(SWEEP_SECONDS)  # a connection that was just accepted is not listed yet
    # After a drain, the supervisor has waited for requests as long as it will: the rest get their error.
    while not (context.is_draining and context.in_flight):
        if server.is_quiet(since=monotonic() - QUIET_SECONDS):
            return
        await asyncio.sleep(SWEEP_SECONDS)


async def _sweep_forever(context: ProxyContext, server: HttpServer) -> None:
    while True:
        # The time before the sleep: if the process was held up, sockets are read before anyone is judged.
        now = monotonic()
        await asyncio.sleep(SWEEP_SECONDS)
        server.sweep(now)
        for engine in context.upstreams.engines.values():
            engine.pool.sweep(now)


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
