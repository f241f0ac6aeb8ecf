"""Accepting TLS connections.

The event loop's own server keeps one certificate for life, and hides a connection until its handshake
is over, so silent ones could use up the descriptors unseen.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from pdctl.proxy.wire.server import HttpServer

PAUSE_SECONDS = 0.1


class TlsAcceptor:
    def __init__(
        self, server: HttpServer, listener: socket.socket, context: Callable[[], ssl.SSLContext | None]
    ) -> None:
        self._server, self._listener, self._context = server, listener, context
        self._loop = asyncio.get_running_loop()
        self._is_closed = False
        listener.setblocking(False)
        self._watch()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._listener)
            self._listener.close()

    def _watch(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            client = self._listener.accept()[0]
        except (BlockingIOError, ConnectionError):  # another proxy on this socket took it, or it has left
            return
        except OSError:  # no descriptor is free, and the listener would stay readable
            self._loop.remove_reader(self._listener)
            self._loop.call_later(PAUSE_SECONDS, self._watch)
            return
        handshakes, task = self._server.handshakes, self._loop.create_task(self._shake_hands(client))
        handshakes[task] = monotonic()
        task.add_done_callback(lambda _: handshakes.pop(task, None))
        self._server.make_room()

    async def _shake_hands(self, client: socket.socket) -> None:
        with suppress(OSError):  # such as plain HTTP, or a client that distrusts the certificate
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._server, client, ssl=self._context(), ssl_handshake_timeout=self._server.upload_timeout
            )
