"""The proxy's settings, and its API key."""

import os
from dataclasses import dataclass, fields
from math import inf
from pathlib import Path
from typing import Any

from pdctl.errors import BadInputError
from pdctl.text import decode
from pdctl.units import KIB, MIB

API_KEY_VARIABLE = "PDCTL_API_KEY"
MAX_KEY_FILE = 4 * KIB


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    routing: str = "auto"
    min_split_tokens: int = 256
    fallback: bool = True
    connector: str = "nixl"
    api_key_file: str | None = None
    first_token_timeout: float = 600
    token_gap_timeout: float = 120
    upload_timeout: float = 10
    drain_timeout: float = 60
    max_body: int = 32 * MIB
    max_active: int = 256
    max_queue: int = 4096

    def __post_init__(self) -> None:
        if self.routing not in ("auto", "always"):
            raise BadInputError(f"routing cannot be {self.routing!r}", "Use auto or always.")
        if not 0 <= self.port <= 65535:
            raise BadInputError(f"there is no port {self.port}", "Use 1 to 65535, or 0 for any free one.")
        for name in ("first_token_timeout", "token_gap_timeout", "upload_timeout", "max_body", "max_active"):
            if not 0 < getattr(self, name) < inf:
                raise BadInputError(f"{name} cannot be {getattr(self, name)}", "Use a number above 0.")
        for name in ("min_split_tokens", "drain_timeout", "max_queue"):
            if not 0 <= getattr(self, name) < inf:
                raise BadInputError(f"{name} cannot be {getattr(self, name)}", "Use 0 or more.")

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Settings":
        """Nulls take the default."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: document[name] for name in names if document.get(name) is not None})


def read_api_key(api_key_file: str | os.PathLike[str] | None) -> str | None:
    """The key in the file, else in $PDCTL_API_KEY, else None."""
    if api_key_file is None:
        source, key = f"${API_KEY_VARIABLE}", os.environ.get(API_KEY_VARIABLE, "").strip()
        if not key:
            return None
    else:
        source = str(api_key_file)
        try:
            with Path(api_key_file).expanduser().open("rb") as file:
                data = file.read(MAX_KEY_FILE + 1)
        except OSError as error:
            raise BadInputError(
                f"cannot read the API key file {source}: {error.strerror}",
                "Name a readable file that holds the key.",
            ) from None
        key = decode(data).strip() if len(data) <= MAX_KEY_FILE else ""
    if not (key and key.isascii() and key.isprintable()):
        raise BadInputError(
            f"{source} does not hold an API key", "Give one line of printable ASCII, of 4 KiB at most."
        )
    return key
