"""What a request's `cache_salt` tells the disk cache: whose blocks these are, or not to keep them.

The proxy marks each salt with its key's owner id, so that one key's blocks can be found and cleared. An id is
16 hex digits. It names a folder, so it must tell nothing of the key, and be the same after every restart.
"""

import re
import secrets

OWNER_DIGITS = 16
NO_KEY = "0" * OWNER_DIGITS  # owns the blocks of requests whose salt has no mark
_OWNED = re.compile(rf"([0-9a-f]{{{OWNER_DIGITS}}})\.")
_THROWAWAY = "throwaway."


def owned_salt(owner: str, salt: str) -> str:
    return f"{owner}.{salt}"


def throwaway_salt() -> str:
    """A fresh one, as for a canary. Its blocks are neither written to disk nor looked for there."""
    return _THROWAWAY + secrets.token_hex(16)


def owner_of(salt: str | None) -> str | None:
    """None for a throwaway salt."""
    if salt and salt.startswith(_THROWAWAY):
        return None
    return mark[1] if (mark := _OWNED.match(salt or "")) else NO_KEY
