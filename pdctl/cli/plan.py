import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.options import JsonOption, ModelOption, PythonOption, SetOption, SysrootOption, TopologyOption
from pdctl.cli.output import note, print_json, say, warn
from pdctl.errors import BadInputError

if TYPE_CHECKING:
    from pdctl.plan.result import Site


def command(
    topology: TopologyOption = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    python: PythonOption = None,
    sysroot: SysrootOption = None,
    shell: Annotated[bool, typer.Option("--shell", help="Print the exact commands, as a script.")] = False,
    role: Annotated[
        str | None,
        typer.Option("--role", metavar="ROLE", help="Give this host to prefill or decode alone."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option("--address", metavar="IP", help="With --role: where other hosts reach this one."),
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time this machine's kernels again, for the forecast.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what `up` would do, why, and how fast it would be. It starts no server.

    \b
    Example:
      pdctl plan -t two-socket
      pdctl plan --model Qwen/Qwen3-8B --set decode.replicas=2 --shell
      pdctl plan -t chat.yaml --role decode --address 10.0.0.2 --shell
    """
    from pdctl.masking import mask_text
    from pdctl.plan.render import documents, text
    from pdctl.runtime.inputs import preview
    from pdctl.topology.load import load_topology

    if shell and as_json:
        raise BadInputError("--shell and --json are two forms of the same plan", "Pass one of them.")
    if measure and sysroot:
        raise BadInputError(
            "--measure times this machine, and --sysroot plans for another", "Pass one of them."
        )
    adapt = _own_host(role, address, is_here=sysroot is None) if role or address else None
    wanted = load_topology(topology, model, overrides or (), python)
    plan, host = preview(wanted, sysroot=sysroot, adapt=adapt, measure=measure, report=note)
    if as_json:
        print_json(documents.as_json(plan))
    elif shell:
        script = documents.as_shell(plan, sys.executable, for_terminal=sys.stdout.isatty())
        sys.stdout.buffer.write(os.fsencode(f"{script}\n"))
        sys.stdout.flush()
    else:
        say("\n".join(text.draw(plan, host)))
    for warning in (*plan.warnings, *(plan.unpinned if shell else ())):
        warn(mask_text(warning))


def _own_host(role: str | None, address: str | None, *, is_here: bool) -> "Callable[[Site], Site]":
    from pdctl.host.network import interface_of, read_address
    from pdctl.plan.inputs.one_role import on_own_host
    from pdctl.plan.inputs.raw_connectors import KV_ROLES

    known = next((each for each in KV_ROLES if each == role), None)
    if known is None or address is None:
        raise BadInputError(
            "a host with one role needs --role prefill or --role decode, and --address",
            "For example: --role prefill --address 10.0.0.1",
        )
    address = read_address(address)
    return partial(
        on_own_host, role=known, address=address, interface=interface_of(address) if is_here else None
    )
