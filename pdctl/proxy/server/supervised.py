"""The proxy as `pdctl up` runs it. The supervisor owns the listening socket and the engine table."""

import asyncio
import socket

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.server import service
from pdctl.proxy.settings import Settings, read_keys


def serve(settings: Settings, listen_fd: int, control_path: str) -> None:
    credentials = Credentials(
        read_keys(settings.api_key_file)
    )  # as a supervisor of an earlier release gives them

    async def main(context: ProxyContext, signals: asyncio.Semaphore) -> None:
        context.use(credentials)
        async with service.controlled(context, control_path) as control:
            # Until there are engines to offer, clients are better off waiting in the socket's backlog.
            stop, table = (
                asyncio.create_task(signals.acquire()),
                asyncio.create_task(control.has_table.wait()),
            )
            await asyncio.wait([stop, table], return_when=asyncio.FIRST_COMPLETED)
            if not stop.done():
                async with service.serving(context, socket.socket(fileno=listen_fd)) as server:
                    await stop
                    await service.make_way(context, server, signals)

    service.run(settings, main)
