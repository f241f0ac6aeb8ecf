"""`pdctl cache`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.options import JsonOption, NameOption
from pdctl.cli.output import print_json, require_linux, say
from pdctl.errors import BadInputError
from pdctl.units import format_size

if TYPE_CHECKING:
    from pdctl.runtime.store.disk_cache import CacheRecord

CLEAR = "clear"


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[clear] [NAME]", help="`clear` empties it. NAME is the deployment."),
    ] = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="NAME", help="Only the blocks of the API key of this name.")
    ] = None,
    path: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The cache of engines that `up` did not start.")
    ] = None,
    name: NameOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the size and hits of a deployment's disk cache, or clear it.

    Both work while the deployment runs, and after `down`.

    \b
    Example:
      pdctl cache
      pdctl cache clear two-socket --key alice
    """
    require_linux("cache")
    from pdctl.connector.store import Store
    from pdctl.proxy.upstreams.disk import owners_named

    words = words or []
    clears = words[:1] == [CLEAR]
    names = [*words[clears:], *filter(None, [name])]
    if len(names) + bool(path) > 1:
        raise BadInputError("name one deployment or one folder", "For example: pdctl cache clear two-socket")
    if key == "":
        raise BadInputError("--key is empty", "Give a key's name, or leave --key out to mean all keys.")
    name, record = _find(next(iter(names), None), path)
    usage = []
    for store in (Store(Path(folder)) for folder in record.folders):
        owners = owners_named(store, key) if key else []
        usage += [each for owner, each in store.usage().items() if owner in owners or not key]
        for owner in owners if clears else ():
            store.clear(owner)
        if clears and not key:
            store.clear()
    size, hits = sum(each.bytes for each in usage), sum(each.hits for each in usage)
    tokens, whose = sum(each.hit_tokens for each in usage), f" of the key {key}" if key else ""
    if as_json:
        where = {"name": name, "key": key, "path": record.folders[0], "earlier_paths": record.folders[1:]}
        figures = {"bytes": size, "limit_bytes": record.limit_bytes, "hits": hits, "hit_tokens": tokens}
        print_json({**where, **figures, "cleared": clears})
    elif clears:
        place = ", ".join(record.folders)
        say(f"Cleared {format_size(size)}{whose} in {place}." if size else f"{place} has no blocks{whose}.")
    else:
        limit = format_size(record.limit_bytes) if record.limit_bytes else "off" if name else "unknown"
        say(f"folder  {record.folders[0]}")
        for folder in filter(lambda each: Store(Path(each)).usage(), record.folders[1:]):
            say(f"        {folder} (from an earlier topology)")
        say(f"size    {format_size(size)}{whose}")
        say(f"limit   {limit}")
        say(f"hits    {hits:,}, which saved computing {tokens:,} tokens")


def _find(name: str | None, path: Path | None) -> tuple[str | None, "CacheRecord"]:
    from pdctl.runtime import client
    from pdctl.runtime.store.disk_cache import CacheRecord, load_record
    from pdctl.runtime.store.state_file import names

    if path:
        if not path.is_dir():
            raise BadInputError(f"{path} is not a folder", "Name the one in the topology's cache.path.")
        return None, CacheRecord([str(path.absolute())])
    records = {each: record for each in names() if (record := load_record(each)).folders}
    if name is None and len(records) > 1:
        raise BadInputError("several deployments have a disk cache", f"Name one of: {', '.join(records)}.")
    name = name or next(iter(records), None)
    if name not in records:
        raise BadInputError(
            f"{client.find(name).name} has no disk cache" if name else "no deployment has a disk cache",
            "Add `cache: {disk: 50GiB}` to the topology, and run `pdctl reload` or `pdctl up`.",
        )
    return name, records[name]
