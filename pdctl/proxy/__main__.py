"""The proxy's own process, which `pdctl up` starts and `pdctl proxy` turns into."""

import argparse
import json
import sys

from pdctl.errors import PdctlError
from pdctl.proxy.server import standalone, supervised
from pdctl.proxy.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pdctl.proxy", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--engines", type=json.loads, help="alone: a JSON object of URLs by role")
    source.add_argument("--control", help="supervised: where to make the control socket")
    parser.add_argument("--listen-fd", type=int, help="supervised: an inherited listening socket")
    parser.add_argument("--settings", type=json.loads, default={}, help="a JSON object")
    arguments = parser.parse_args()
    if (arguments.control is None) != (arguments.listen_fd is None):
        parser.error("--control and --listen-fd go together")
    try:
        settings = Settings.from_document(arguments.settings)
        if arguments.control is None:
            standalone.serve(settings, arguments.engines)
        else:
            supervised.serve(settings, arguments.listen_fd, arguments.control)
    except PdctlError as error:
        print(f"error: {error.message}\nfix: {error.fix}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
