"""The API key that a topology gives its engines. It goes by the environment, which `ps` does not show."""

import re
from collections.abc import Iterable, Iterator

from pdctl.engine.connector_copy import PACKAGE
from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError

KEY_VARIABLE, _FLAG = "VLLM_API_KEY", "api-key"
# vLLM asks for its key on a few routes only. This asks on all that serve, for the one in guard.KEY_VARIABLE.
# The last middleware is the outermost, so the key guards the requests' tallies too.
GUARD = ("--middleware", f"{PACKAGE}.tally.CountRequests", "--middleware", f"{PACKAGE}.guard.RequireKey")


def with_key_in_env(settings: EngineSettings) -> EngineSettings:
    keys, settings = _keys(settings), settings.without(_FLAG, KEY_VARIABLE)
    return settings.with_env({KEY_VARIABLE: keys[0]}) if keys else settings


def key_faults(roles: Iterable[EngineSettings]) -> Iterator[BadInputError]:
    """No message shows a key."""
    keys, *others = set(map(_keys, roles))
    if others or len(keys) > 1:
        yield BadInputError(
            f"all engines need one and the same `{_FLAG}` or {KEY_VARIABLE}, since the proxy sends one",
            "Set it once, under `engine`. Clients' keys go in `proxy.api_key_file`.",
        )
    elif keys and not re.fullmatch(r"[!-~]+", keys[0]):
        yield BadInputError("the engines' API key can't go in a header", "Use ASCII, with no spaces.")


def _keys(settings: EngineSettings) -> tuple[str, ...]:
    """As in vLLM, the flag wins."""
    given = settings.flags.get(_FLAG) or settings.env.get(KEY_VARIABLE) or ()
    return tuple(map(str, given if isinstance(given, list | tuple) else [given]))
