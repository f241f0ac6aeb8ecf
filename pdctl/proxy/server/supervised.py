"""The proxy as `pdctl up` runs it. The supervisor owns its listening socket, keys and engine table."""

import asyncio
import socket

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.credentials import read_credentials
from pdctl.proxy.server import service
from pdctl.proxy.settings import Settings
from pdctl.tasks import first


def serve(settings: Settings, listen_fd: int, control_path: str) -> None:
    async def main(context: ProxyContext, signals: asyncio.Semaphore) -> None:
        async with service.controlled(context, control_path) as control:
            # Until there are engines to offer, clients are better off waiting in the socket's backlog.
            stop = asyncio.create_task(signals.acquire())
            await first(asyncio.shield(stop), control.has_table.wait())
            if not stop.done():
                if not control.has_credentials:  # the first release's supervisor leaves the keys to us
                    context.use(read_credentials(settings))
                async with service.serving(context, socket.socket(fileno=listen_fd), control) as server:
                    await stop
                    await service.make_way(context, server, signals)

    service.run(settings, main)
