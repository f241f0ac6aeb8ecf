"""The proxy as `pdctl up` runs it. The supervisor owns the listening socket and the engine table."""

import asyncio
import socket

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.server import service
from pdctl.proxy.settings import Settings, read_api_key


def serve(settings: Settings, listen_fd: int, control_path: str) -> None:
    api_key = read_api_key(settings.api_key_file)

    async def main(context: ProxyContext, stop: asyncio.Event) -> None:
        async with service.controlled(context, control_path) as control:
            # Until there are engines to offer, clients are better off waiting in the socket's backlog.
            events = [asyncio.create_task(event.wait()) for event in (control.has_table, stop)]
            await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            if not stop.is_set():
                listener = socket.socket(fileno=listen_fd)
                async with service.serving(context, listener, api_key, has_successor=True):
                    await stop.wait()

    service.run(settings, main)
