"""A vLLM plugin that keeps torch's stores on loopback.

An engine's ranks meet at such a store. It has no authentication, and it listens on every address of the
host, whichever address it was given.
"""

import socket
from contextlib import suppress
from typing import Any

import torch

_LOOPBACK = "127.0.0.1"
_PARAMETERS = ("host_name", "port", "world_size", "is_master")


def register() -> None:
    store = torch.distributed.TCPStore
    create = store.__init__

    def create_on_loopback(self: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        is_local_server = given.get("is_master") and given["host_name"] in (_LOOPBACK, "localhost")
        if is_local_server and given.get("master_listen_fd") is None:
            # The port may be taken by a store of this process, which torch then shares.
            with suppress(OSError):
                listener = socket.create_server((_LOOPBACK, given["port"]))
                given["port"], given["master_listen_fd"] = listener.getsockname()[1], listener.detach()
                args, kwargs = (*map(given.pop, _PARAMETERS[: len(args)]), *args[len(_PARAMETERS) :]), given
        create(self, *args, **kwargs)

    store.__init__ = create_on_loopback
