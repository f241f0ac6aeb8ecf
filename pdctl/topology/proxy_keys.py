"""The topology's `proxy:` keys, made from the proxy's own declarations."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, create_model

from pdctl.proxy.settings import DECLARATIONS, Declaration, Settings
from pdctl.topology.section import Section, Size, Timeout

_TYPES: dict[str, Any] = {
    "address": str,
    "port": Annotated[int, Field(ge=1, le=65535)],
    "switch": bool,
    "file": Annotated[str, Field(min_length=1, max_length=4096)],
    "seconds": Timeout,
    "size": Size,
}


def _key(declared: Declaration) -> Any:
    kind: Any
    if declared.choices:
        kind = Literal[declared.choices]
    elif declared.kind == "count":
        kind = Annotated[int, Field(ge=0 if declared.may_be_zero else 1, le=declared.key_limit)]
    else:
        kind = _TYPES[declared.kind]
    default = declared.default if declared.key_default is None else declared.key_default
    meaning = declared.meaning
    if declared.key_unset:
        default, meaning = None, f"{meaning} Unset: {declared.key_unset}."
    return kind | None if default is None else kind, Field(default, description=meaning)


if TYPE_CHECKING:

    class ProxyKeys(Section, Settings):  # type: ignore[misc]
        """Type checkers can't follow `create_model`."""

        port: int | None = None  # type: ignore[assignment]

else:
    _keys = {name: _key(declared) for name, declared in DECLARATIONS.items() if declared.is_key}
    ProxyKeys = create_model("ProxyKeys", __base__=Section, **_keys)
