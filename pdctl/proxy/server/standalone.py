"""The proxy on its own, in front of engines that something else runs."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import NoReturn

from pdctl.errors import BadInputError, PdctlError
from pdctl.proxy.context import ProxyContext
from pdctl.proxy.credentials import read_credentials
from pdctl.proxy.proof.prover import proving
from pdctl.proxy.server import service
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams import discovery
from pdctl.proxy.upstreams.checker import HealthChecker

Urls = Mapping[str, Sequence[str]]  # by role


def run(settings: Settings, urls: Urls) -> NoReturn:
    """Turns this process into the proxy. A fresh interpreter sheds the CLI's libraries, 12 MiB of them."""
    _read_targets(urls)
    options = ["--engines", json.dumps(urls), "--settings", json.dumps(asdict(settings))]
    env = {**os.environ, "PYTHONSAFEPATH": "1"}  # import nothing from the user's folder
    os.execve(sys.executable, [sys.executable, "-m", "pdctl.proxy", *options], env)


def serve(settings: Settings, urls: Urls) -> None:
    """Serves until SIGTERM or Ctrl-C. A second signal ends the drain. SIGHUP reads the credentials again."""
    targets = _read_targets(urls)
    credentials = read_credentials(settings)

    async def main(context: ProxyContext, signals: asyncio.Semaphore) -> None:
        context.use(credentials)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _rotate, context)
        async with (
            checking_health(context, targets, discovery.resolve),
            proving(context, is_split=bool(urls.get("prefill"))),
            service.serving(context, listener) as server,
        ):
            host, port = listener.getsockname()[:2]
            context.log.write(
                f"listening on {settings.scheme}://{f'[{host}]' if ':' in host else host}:{port}"
            )
            await signals.acquire()
            await service.drain(context, server, signals)

    with _listen(settings.host, settings.port) as listener:
        service.run(settings, main)


@asynccontextmanager
async def checking_health(
    context: ProxyContext, targets: Sequence[discovery.DiscoveryTarget], resolve: discovery.Resolver
) -> AsyncIterator[None]:
    """Enters once every engine has been checked, so that the first request does not fall back."""
    checker = HealthChecker(context, targets, resolve)
    await checker.update()
    following = asyncio.create_task(checker.follow())
    try:
        yield
    finally:
        following.cancel()


def _rotate(context: ProxyContext) -> None:
    try:
        context.use(read_credentials(context.settings))
    except PdctlError as error:
        context.log.write(
            f"warning: the keys and certificate stay as they were: {error.message}. {error.fix}"
        )
    else:
        certificate = ", and the certificate" if context.tls else ""
        context.log.write(f"reloaded: API keys ({len(context.keys)}){certificate}")


def _read_targets(urls: Urls) -> list[discovery.DiscoveryTarget]:
    targets = [discovery.parse_target(role, url) for role in urls for url in urls[role]]
    roles = {target.role for target in targets}
    if not roles or ("prefill" in roles) != ("decode" in roles):
        raise BadInputError(
            "the proxy needs engines of both roles, or unified ones",
            "Give --prefill URL and --decode URL, or --unified URL.",
        )
    return targets


def _listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
    except (OSError, ValueError):
        raise BadInputError(
            f"{host!r} is not an address", "Use --host 127.0.0.1, or 0.0.0.0 for all."
        ) from None
    try:
        return socket.create_server(
            address, family=family, backlog=service.BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise PdctlError(
            f"cannot listen on {host}:{port}: {reason}", "Choose another --port or --host."
        ) from None
