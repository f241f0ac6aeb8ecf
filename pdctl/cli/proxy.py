"""`pdctl proxy`."""

from enum import Enum
from typing import Annotated

import typer

from pdctl.errors import BadInputError
from pdctl.proxy.settings import Settings
from pdctl.units import format_size, parse_size


class Routing(str, Enum):
    auto = "auto"
    always = "always"


class Connector(str, Enum):
    nixl = "nixl"
    tmpfs = "tmpfs"
    mooncake = "mooncake"


def command(
    prefill: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A prefill engine; repeats.")
    ] = None,
    decode: Annotated[list[str] | None, typer.Option(metavar="URL", help="A decode engine; repeats.")] = None,
    unified: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An engine that does both; repeats.")
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Listen here.")] = Settings.host,
    port: Annotated[int, typer.Option(metavar="N", help="Listen on this port; 0 takes any.")] = Settings.port,
    routing: Annotated[
        Routing, typer.Option(help="auto sends short prompts straight to decode.")
    ] = Routing.auto,
    min_split_tokens: Annotated[
        int, typer.Option(metavar="N", help="The shortest prompt that auto splits.")
    ] = Settings.min_split_tokens,
    connector: Annotated[Connector, typer.Option(help="The engines' KV connector.")] = Connector.nixl,
    fallback: Annotated[
        bool, typer.Option(help="Let one role serve alone while the other has no engine.")
    ] = Settings.fallback,
    api_key_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Require this key; else $PDCTL_API_KEY, if set.")
    ] = None,
    first_token_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="An engine is hung if it is silent for this long.")
    ] = Settings.first_token_timeout,
    token_gap_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The same, between two tokens.")
    ] = Settings.token_gap_timeout,
    upload_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a client's request may stall.")
    ] = Settings.upload_timeout,
    drain_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long requests may run after SIGTERM.")
    ] = Settings.drain_timeout,
    max_body: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest request, in bytes or with a unit.")
    ] = format_size(Settings.max_body),
    max_active: Annotated[
        int, typer.Option(metavar="N", help="Requests at once, for each decode engine.")
    ] = Settings.max_active,
    max_queue: Annotated[
        int, typer.Option(metavar="N", help="Requests that may wait; more get 429.")
    ] = Settings.max_queue,
) -> None:
    """Run the proxy alone, in front of any vLLM engines.

    A URL is http://HOST:PORT, or dns+http://NAME:PORT to follow all the addresses of a name.

    \b
    Example:
      pdctl proxy --prefill http://127.0.0.1:8100 \\
                  --decode http://127.0.0.1:8200 --port 8000
    """
    from pdctl.proxy.server import standalone

    settings = Settings(
        host=host,
        port=port,
        routing=routing.value,
        min_split_tokens=min_split_tokens,
        connector=connector.value,
        fallback=fallback,
        api_key_file=api_key_file,
        first_token_timeout=first_token_timeout,
        token_gap_timeout=token_gap_timeout,
        upload_timeout=upload_timeout,
        drain_timeout=drain_timeout,
        max_body=_bytes(max_body),
        max_active=max_active,
        max_queue=max_queue,
    )
    standalone.run(settings, {"prefill": prefill or [], "decode": decode or [], "unified": unified or []})


def _bytes(size: str) -> int:
    try:
        return int(size) if size.isdecimal() else parse_size(size)
    except ValueError as error:
        raise BadInputError(f"--max-body: {error}", "Use a size such as 32MiB.") from None
