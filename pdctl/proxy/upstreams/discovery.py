"""Engines' URLs as the user gives them, and the addresses that a DNS name stands for."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from pdctl.errors import BadInputError
from pdctl.proxy.wire.timeouts import within

RESOLVE_SECONDS = 3
_HOST = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|[\da-f]*:[\da-f:.]+", re.ASCII)
_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))

Resolver = Callable[[str], Awaitable[list[str]]]


@dataclass(frozen=True)
class DiscoveryTarget:
    role: str
    scheme: str
    host: str
    port: int
    is_dns: bool  # each of the name's addresses is an engine

    def url(self, host: str) -> str:
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}"


def parse_target(role: str, text: str) -> DiscoveryTarget:
    fix = "Write it as http://HOST:PORT, or as dns+http://NAME:PORT for all of a name's addresses."
    if "@" in text:
        raise BadInputError(f"the {role} URL holds a user name or password", fix)
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise BadInputError(f"the {role} URL {text!r} is malformed", fix) from None
    if parts.scheme not in ("http", "https", "dns+http") or not _HOST.fullmatch(host) or port == 0:
        raise BadInputError(f"the {role} URL {text!r} names no HTTP server", fix)
    if parts.path.rstrip("/") not in ("", "/v1") or parts.query or parts.fragment:
        raise BadInputError(f"the {role} URL {text!r} has a path", fix)
    scheme = parts.scheme.removeprefix("dns+")
    return DiscoveryTarget(
        role, scheme, host, port or (443 if scheme == "https" else 80), scheme != parts.scheme
    )


async def resolve(name: str) -> list[str]:
    """Raises OSError if DNS itself fails. A headless Service with no ready pod has no name, and gives []."""
    lookup = asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    try:
        records = await within(RESOLVE_SECONDS, lookup)
    except socket.gaierror as error:
        if error.errno in _NO_SUCH_NAME:
            return []
        raise
    # A dual-stack pod has an address of each family, and is one engine.
    preferred = [record for record in records if record[0] == socket.AF_INET] or records
    return sorted({str(record[4][0]) for record in preferred})
