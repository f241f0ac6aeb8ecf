"""The topology's `proxy:` keys, made from the proxy's own declarations."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, create_model, model_validator

from pdctl.proxy import limits, origins
from pdctl.proxy.settings import DECLARATIONS, Declaration, Settings
from pdctl.topology.binding import NULLS, Cursor, ReadWith, entries, is_bare, read_mapping, read_scalar
from pdctl.topology.document import Node
from pdctl.topology.section import LIST, Seconds, Section, SettingError, Size, Timeout
from pdctl.topology.spelling import same

FILE_KEYS = tuple(name for name, each in DECLARATIONS.items() if each.kind == "file" and each.is_key)


def _origins(value: Any) -> tuple[str, ...] | None:
    texts = [value] if isinstance(value, str) else value or ()
    try:
        return origins.parse_origins(map(str, texts)) or None
    except ValueError as error:
        raise SettingError(str(error), origins.FIX) from None


def _read_clients(node: Node, at: Cursor) -> dict[str, Any]:
    """Each entry is checked here too, where its line is known."""

    def read_entry(entry: Node, at: Cursor) -> Any:
        if is_bare(entry, "", *NULLS):
            return None
        value: object = entry.value
        if isinstance(value, tuple):
            pairs = entries(entry, at, lambda key: same(key, limits.RANGES) or key, "weight")
            value = {key: read_scalar(pair.node, at / key) for key, pair in pairs}
        try:
            limits.parse_clients({at.path[-1]: value})
        except ValueError as error:
            raise entry.place.error(f"proxy.clients: {error}", limits.FIX) from None
        return value

    return read_mapping(node, at, read_entry)


_LIMITS = {
    name: {"type": "number" if name == "weight" else "integer", "minimum": least, "maximum": most}
    for name, (least, most) in limits.RANGES.items()
}
_CLIENTS = {
    "type": "object",
    "additionalProperties": {"type": "object", "properties": _LIMITS, "additionalProperties": False},
}
_TEXT = {"type": "string"}
_TEXTS = {"title": "list", "anyOf": [_TEXT, {"type": "array", "items": _TEXT}, {"type": "null"}]}
_TYPES: dict[str, Any] = {
    "address": str,
    "port": Annotated[int, Field(ge=1, le=65535)],
    "switch": bool,
    "file": Annotated[str, Field(min_length=1, max_length=4096)],
    "seconds": Timeout,
    "size": Size,
    "origins": Annotated[tuple[str, ...] | None, BeforeValidator(_origins), WithJsonSchema(_TEXTS), LIST],
    "names": Annotated[tuple[str, ...] | None, WithJsonSchema(_TEXTS), LIST],
    "clients": Annotated[
        limits.Entries | None,
        BeforeValidator(lambda value: limits.parse_clients(value) if value else None),
        WithJsonSchema(_CLIENTS),
        ReadWith(_read_clients),
    ],
}


def _key(declared: Declaration) -> Any:
    kind: Any
    if declared.choices:
        kind = Literal[declared.choices]
    elif declared.kind == "count":
        kind = Annotated[int, Field(ge=0 if declared.may_be_zero else 1, le=declared.key_limit)]
    elif declared.kind == "seconds" and declared.may_be_zero:
        kind = Seconds
    else:
        kind = _TYPES[declared.kind]
    default, meaning = declared.default, declared.meaning
    if declared.key_unset:
        default, meaning = None, f"{meaning} Unset: {declared.key_unset}."
    # A list's reader must stay outermost.
    is_optional = default is None and declared.kind not in ("origins", "names", "clients")
    return kind | None if is_optional else kind, Field(default, description=meaning)


if TYPE_CHECKING:

    class ProxyKeys(Section, Settings):  # type: ignore[misc]
        """Type checkers can't follow `create_model`."""

        port: int | None = None  # type: ignore[assignment]

else:

    class _Rules(Section):
        scheme = Settings.scheme

        @model_validator(mode="after")
        def _key_has_certificate(self):
            if self.tls_key_file and not self.tls_cert_file:
                raise SettingError(
                    "a TLS key needs its certificate", "Set `tls_cert_file` too.", "tls_key_file"
                )
            return self

    _keys = {name: _key(declared) for name, declared in DECLARATIONS.items() if declared.is_key}
    ProxyKeys = create_model("ProxyKeys", __base__=_Rules, **_keys)
