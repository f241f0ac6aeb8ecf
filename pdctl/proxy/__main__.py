"""The proxy as `pdctl up` runs it. The supervisor owns the listening socket and the engine table."""

import argparse
import asyncio
import json
import socket
import sys

from pdctl.errors import PdctlError
from pdctl.proxy import service
from pdctl.proxy.context import Context
from pdctl.proxy.settings import Settings, read_api_key


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pdctl.proxy", description=__doc__)
    parser.add_argument("--listen-fd", type=int, required=True, help="an inherited listening socket")
    parser.add_argument("--control", required=True, help="where to make the control socket")
    parser.add_argument("--settings", type=json.loads, default={}, help="a JSON object")
    arguments = parser.parse_args()

    async def serve(context: Context, stop: asyncio.Event) -> None:
        api_key = read_api_key(context.settings.api_key_file)
        listener = socket.socket(fileno=arguments.listen_fd)
        async with (
            service.serving(context, listener, api_key),
            service.controlled(context, arguments.control),
        ):
            await stop.wait()

    try:
        service.run(Settings.from_document(arguments.settings), serve)
    except PdctlError as error:
        print(f"error: {error.message}\nfix: {error.fix}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
