"""`pdctl keys`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.options import JsonOption, NameOption, TopologyOption
from pdctl.cli.output import note, print_json, require_linux, say
from pdctl.errors import BadInputError, PdctlError

if TYPE_CHECKING:
    from pdctl.proxy.key_edits import KeyFile

command = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

ClientArgument = Annotated[str, typer.Argument(metavar="CLIENT", help="The key's name, such as alice.")]
FileOption = Annotated[
    Path | None,
    typer.Option("--api-key-file", metavar="FILE", help="The key file, in place of a deployment."),
]
_DEFAULT_TOPOLOGY = "topology.yaml"


@command.callback()
def _group() -> None:
    """Add, list and revoke API keys. A change holds at once.

    The key file is that of the running deployment, or else of ./topology.yaml.

    \b
    Example:
      pdctl keys add alice
      pdctl keys revoke alice --name chat
    """
    require_linux("keys")


@command.command()
def add(
    client: ClientArgument,
    name: NameOption = None,
    topology: TopologyOption = None,
    api_key_file: FileOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Revoke the key that has this name.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Make a key, and print it this once.

    \b
    Example:
      export OPENAI_API_KEY=$(pdctl keys add alice)
    """
    from pdctl.proxy.key_edits import locked

    with locked(_find_file(name, topology, api_key_file)) as file:
        earlier, key = file.named(client), file.add(client)
        if earlier and not replace:
            raise BadInputError(
                f"{client} has a key already", "Choose another name, or pass --replace to revoke that key."
            )
        file.remove(earlier)
        file.save()
        applied, failure = _apply(file, f"Added {client} to {file.path}")
    if as_json:
        print_json({"name": client, "key": key, "file": str(file.path), "deployments": applied})
    else:
        say(key)
    if failure:
        raise failure


@command.command("list")
def list_keys(
    name: NameOption = None,
    topology: TopologyOption = None,
    api_key_file: FileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the keys' names, and never a key.

    \b
    Example:
      pdctl keys list --json
    """
    from pdctl.proxy.key_edits import KeyFile
    from pdctl.proxy.key_file import shown_names

    file = KeyFile(_find_file(name, topology, api_key_file))
    names = list(shown_names(file.keys).values())
    if as_json:
        print_json({"file": str(file.path), "keys": [{"name": each} for each in names]})
    elif names:
        say("\n".join(names))
    else:
        note(f"{file.path} has no keys. Make one with `pdctl keys add NAME`.")


@command.command()
def revoke(
    client: ClientArgument,
    name: NameOption = None,
    topology: TopologyOption = None,
    api_key_file: FileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the keys of that name. Their requests under way finish.

    \b
    Example:
      pdctl keys revoke alice
    """
    from pdctl.proxy.key_edits import locked

    with locked(_find_file(name, topology, api_key_file)) as file:
        if not (revoked := file.named(client)):
            raise BadInputError(f"no key in {file.path} has that name", "`pdctl keys list` shows the names.")
        if revoked == file.keys.keys():
            raise BadInputError(
                f"{client} has the last key, and a proxy does not run on an empty key file",
                "Add another key first, or change this one with `pdctl keys add NAME --replace`.",
            )
        file.remove(revoked)
        file.save()
        applied, failure = _apply(file, f"Removed {client} from {file.path}")
    if as_json:
        print_json({"name": client, "revoked": len(revoked), "file": str(file.path), "deployments": applied})
    if failure:
        raise failure


def _find_file(name: str | None, topology: str | None, file: Path | None) -> Path:
    from pdctl.runtime import client, keys
    from pdctl.topology.load import load_topology

    if sum(each is not None for each in (name, topology, file)) > 1:
        raise BadInputError("more than one key file is named", "Give --name, --topology or --api-key-file.")
    if not (name or topology or file):
        running = [record for record in client.known_records() if record.is_running]
        if len(running) > 1 and len(files := set(map(keys.file_of, running))) == 1:
            file = files.pop()
        elif not running and Path(_DEFAULT_TOPOLOGY).is_file():
            topology = _DEFAULT_TOPOLOGY
        elif not client.known_records():
            raise BadInputError(
                f"there is no deployment, and no {_DEFAULT_TOPOLOGY} here",
                "Pass --topology FILE, or --api-key-file keys.txt.",
            )
    found: str | Path | None = file
    if topology:
        found = load_topology(topology).proxy.api_key_file
    elif not file:
        record = client.find(name)
        name, found = record.name, keys.file_of(record)
    if not found:
        raise BadInputError(
            f"{topology or name} has no key file",
            "Write `api_key_file: keys.txt` under `proxy:` in the topology, and run `pdctl keys add NAME`.",
        )
    return Path(os.path.realpath(Path(found).expanduser()))


def _apply(file: "KeyFile", change: str) -> tuple[list[str], PdctlError | None]:
    """The deployments that have taken the keys, and an error if any has not."""
    from pdctl.runtime import keys

    results = dict(keys.apply(file.path))
    applied = sorted(name for name, error in results.items() if not error)
    if applied:
        note(f"{change}. That now holds in {', '.join(applied)}.")
    else:
        later = " That holds from the next `pdctl up`, or once a lone `pdctl proxy` gets SIGHUP."
        note(f"{change}.{'' if results else later}")
    if not (failed := {name: error for name, error in results.items() if error}):
        return applied, None
    return applied, PdctlError(
        "\n".join(f"{name} still has its earlier keys: {error.message}" for name, error in failed.items()),
        f"Run {' and '.join(f'`pdctl reload {name}`' for name in failed)}.",
    )
