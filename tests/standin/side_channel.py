"""NIXL's handshake. Each data-parallel rank listens on a port of its own, which its handles name."""

import os
import socket
import threading
from contextlib import suppress


def listen(engine_id, data_rank):
    """Returns the fields that a handle needs."""
    host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "localhost")
    port = int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600)) + data_rank
    server = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)

    def serve():
        while True:
            with suppress(OSError), server.accept()[0] as connection:
                connection.sendall(engine_id.encode())

    threading.Thread(target=serve, daemon=True).start()
    return {"remote_engine_id": engine_id, "remote_host": host, "remote_port": port}


def reaches(handle):
    """Whether the engine that a handle names answers at the address that it names."""
    address = handle["remote_host"], handle["remote_port"]
    with suppress(OSError), socket.create_connection(address, 30) as connection:
        return connection.recv(256).decode() == handle["remote_engine_id"]
    return False
