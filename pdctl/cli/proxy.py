"""`pdctl proxy`."""

import json
from enum import Enum
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from pdctl.errors import BadInputError
from pdctl.proxy import limits, origins
from pdctl.proxy.settings import DECLARATIONS, Declaration, Settings
from pdctl.units import format_size, parse_size

# The type and the placeholder of each kind of setting's flag.
_FLAG_FORMS: dict[str, tuple[Any, str | None]] = {
    "address": (str, "ADDRESS"),
    "port": (int, "N"),
    "switch": (bool, None),
    "file": (str | None, "PATH"),
    "count": (int, "N"),
    "seconds": (float, "SECONDS"),
    "size": (str, "SIZE"),
    "origins": (list[str] | None, "ORIGIN"),
    "names": (list[str] | None, "NAME"),
    "clients": (str | None, "JSON"),
}
_FIXES = {
    "size": "Use a size such as 32MiB.",
    "origins": origins.FIX,
    "clients": f'Write JSON, such as {{"alice": {{"weight": 2}}}}. {limits.FIX}',
}


def command(
    prefill: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A prefill engine; repeats.")
    ] = None,
    decode: Annotated[list[str] | None, typer.Option(metavar="URL", help="A decode engine; repeats.")] = None,
    unified: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An engine that does both; repeats.")
    ] = None,
    **flags: Any,
) -> None:
    """Run the proxy alone, in front of any vLLM engines.

    A URL is http://HOST:PORT, or dns+http://NAME:PORT to follow all the addresses of a name.
    --port 0 takes any free port. SIGHUP reads the API keys and the certificate again.

    \b
    Example:
      pdctl proxy --prefill http://127.0.0.1:8100 \\
                  --decode http://127.0.0.1:8200 --port 8000
    """
    from pdctl.proxy.server import standalone

    settings = Settings(**{name: _read_flag(name, value) for name, value in flags.items()})
    standalone.run(settings, {"prefill": prefill or [], "decode": decode or [], "unified": unified or []})


def _flag(name: str, declared: Declaration) -> Parameter:
    if declared.choices:
        kind, placeholder = Enum(name, {choice: choice for choice in declared.choices}), None
    else:
        kind, placeholder = _FLAG_FORMS[declared.kind]
    option = typer.Option(metavar=placeholder, help=declared.meaning.replace("`", ""))
    default = format_size(declared.default) if declared.kind == "size" else declared.default
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _read_flag(name: str, value: Any) -> Any:
    kind = DECLARATIONS[name].kind
    try:
        if kind == "size":
            return int(value) if value.isdecimal() else parse_size(value)
        if kind == "origins":
            return origins.parse_origins(value or ()) or None
        if kind == "clients" and value is not None:
            return limits.parse_clients(json.loads(value))
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"--{name.replace('_', '-')}: {error}", _FIXES[kind]) from None
    return value.value if isinstance(value, Enum) else value


# Typer reads a command's flags from its signature, in which the settings take the place of `**flags`.
*_urls, _ = signature(command).parameters.values()
vars(command)["__signature__"] = Signature([*_urls, *(_flag(*item) for item in DECLARATIONS.items())])
