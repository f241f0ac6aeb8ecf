"""`pdctl export`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.options import ModelOption, PythonOption, SetOption, TopologyOption
from pdctl.cli.output import note, warn

if TYPE_CHECKING:
    from pdctl.export.result import Export

command = typer.Typer(rich_markup_mode=None, no_args_is_help=True)


@command.callback()
def export() -> None:
    """Render a topology for Kubernetes or systemd.

    \b
    Example:
      pdctl export systemd -t two-socket.yaml
    """


@command.command()
def kubernetes(
    topology: TopologyOption = None, model: ModelOption = None, overrides: SetOption = None
) -> None:
    """Print the Kubernetes objects of a whole deployment.

    Settings go under the topology's `kubernetes` key. `kubernetes.pdctl_image` must name an image built
    from pdctl's Dockerfile.

    \b
    Example:
      pdctl export kubernetes -t two-socket.yaml \\
        --set kubernetes.pdctl_image=REGISTRY/pdctl:1 | kubectl apply -f -
    """
    from pdctl.export.api import kubernetes_manifests

    _show(kubernetes_manifests(topology, model, overrides or ()))


@command.command()
def systemd(
    topology: TopologyOption = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    run_as: Annotated[
        str | None, typer.Option("--run-as", metavar="USER", help="The service's user; by default, you.")
    ] = None,
    user: Annotated[bool, typer.Option("--user", help="Write a unit for `systemctl --user`.")] = False,
) -> None:
    """Print a unit that starts the deployment at boot.

    \b
    Example:
      pdctl export systemd -t two-socket.yaml |
        sudo tee /etc/systemd/system/pdctl-two-socket.service
    """
    from pdctl.export.api import systemd_unit

    _show(systemd_unit(topology, model, overrides or (), python, run_as=run_as, user_unit=user))


def _show(result: "Export") -> None:
    sys.stdout.buffer.write(result.text.encode())
    sys.stdout.flush()
    for line in result.warnings:
        warn(line)
    for line in result.notes:
        note(line)
