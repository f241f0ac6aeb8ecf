"""Which ports are free, and the listening socket that outlives proxy restarts."""

import errno
import os
import re
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from pdctl.errors import BadInputError, PdctlError

_BACKLOG = 4096
_RESERVATION = "pdctl-port-"


class Reservations:
    """An engine's port is free while it starts or restarts, so each is also claimed under an abstract
    socket name. Those are seen by every user's pdctl, can be had only once, and end with their holder.
    """

    def __init__(self) -> None:
        self.descriptors: dict[int, int] = {}  # by port; they are inherited by the supervisor

    def hold(self, ports: Collection[int]) -> None:
        """These, and no others."""
        for port in self.descriptors.keys() - set(ports):
            os.close(self.descriptors.pop(port))
        for port in sorted(set(ports) - self.descriptors.keys()):
            with socket.socket(socket.AF_UNIX) as claim:
                try:
                    claim.bind(f"\0{_RESERVATION}{port}")
                except OSError:
                    raise PortTakenError(
                        f"port {port} belongs to another deployment",
                        "Choose another proxy.port, or leave it out to get a free one.",
                    ) from None
                self.descriptors[port] = claim.detach()


class PortTakenError(PdctlError):
    pass


def reserved_ports() -> frozenset[int]:
    with suppress(OSError):
        table = Path("/proc/net/unix").read_text(errors="replace")
        return frozenset(map(int, re.findall(rf"@{_RESERVATION}(\d+)$", table, re.MULTILINE)))
    return frozenset()


def listens_on(port: int, tree: Iterable[psutil.Process]) -> bool:
    for process in tree:
        with suppress(psutil.Error):
            if any(
                each.status == "LISTEN" and each.laddr[1] == port for each in process.net_connections("tcp")
            ):
                return True
    return False


def busy_ports() -> frozenset[int]:
    """Read from /proc/net, since psutil would also walk every process's descriptors."""
    ports = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows = (line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:])
            ports |= {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}
    return frozenset(ports)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            free = next(other for other in range(8000, 65536) if other not in busy_ports() | {port})
            raise PdctlError(
                f"port {port} is taken{_holder(port)}",
                f"Stop that program, or choose another port: --set proxy.port={free}",
            ) from None
        raise BadInputError(
            f"can't listen on {host} port {port}: {error.strerror}",
            "Set proxy.host to an address of this machine, and proxy.port to 1024 or above.",
        ) from None


def url_of(host: str, port: int, scheme: str = "http") -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _holder(port: int) -> str:
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == "LISTEN" and connection.pid and connection.laddr[1:2] == (port,):
                return f" by {psutil.Process(connection.pid).name()} (pid {connection.pid})"
    return ""
