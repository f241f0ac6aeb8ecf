"""`pdctl up`."""

import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from pdctl.cli.options import JsonOption, ModelOption, PythonOption, SetOption, TopologyOption
from pdctl.cli.output import note, print_json, require_linux, say, warn
from pdctl.errors import PdctlError

if TYPE_CHECKING:
    from pdctl.runtime.launch import Launched
    from pdctl.runtime.status import Status


def command(
    topology: TopologyOption = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return when ready; keep running.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Start the engines and the proxy, and prove that KV moves.

    Ctrl-C drains and stops; a second one stops at once.

    \b
    Example:
      pdctl up --topology two-socket.yaml --detach
    """
    require_linux("up")
    from dataclasses import asdict

    from pdctl.cli import deployment_view as view
    from pdctl.runtime import client
    from pdctl.runtime.handoff import Source
    from pdctl.runtime.launch import launch
    from pdctl.runtime.system.notify import notify

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
            signal.signal(number, _interrupt)
    source = Source.of(topology, model, overrides or (), python)
    wanted = source.load()
    launched = launch(wanted, source, note)
    ready = False
    try:
        status, ready = see_to_ready(launched), True
        notify("READY=1")
        if detach:
            launched.detach()
        if as_json:
            print_json(asdict(status))
        else:
            view.show_ready(status, wanted.proxy.api_key_file, is_pooling=launched.plan.is_pooling)
            say(f"\nStop it with `pdctl down {status.name}`" + ("." if detach else ", or Ctrl-C.\n"))
        if detach:
            return
        with view.live(stderr=as_json) as show:
            for status in client.follow(launched.record, interval=1):
                show(status)
        if status.state == "failed":
            raise PdctlError(status.error, status.fix)
    except KeyboardInterrupt:
        notify("STOPPING=1")
        _stop(launched, drain=ready)
        raise typer.Exit(0 if ready else 130) from None
    except PdctlError:
        _stop(launched, drain=False)
        raise


def see_to_ready(launched: "Launched") -> "Status":
    """Show a start and its warnings until the deployment is ready."""
    from pdctl.cli import deployment_view as view
    from pdctl.runtime import client

    warned = list(launched.record.status.warnings)
    for warning in warned:
        warn(warning)
    with view.live(stderr=True, headline=False) as show:
        status = client.wait_until_ready(launched.record, show)
    for warning in status.warnings:
        if warning not in warned:
            warn(warning)
    return status


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _stop(launched: "Launched", *, drain: bool) -> None:
    from pdctl.cli.down import stop

    with suppress(OSError):  # the terminal may be gone; the supervisor then stops with this process
        stop(launched.record, at_once=not drain, quiet=not launched.record.is_running)
    launched.reap()
