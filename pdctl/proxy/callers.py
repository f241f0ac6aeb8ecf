"""Who sends a request, and what keeps callers apart in the engines.

All of it follows from a caller's key, so it is the same in every proxy and after every restart.
"""

import asyncio
import hashlib
import hmac
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pdctl.connector.salts import OWNER_DIGITS, owned_salt
from pdctl.proxy.key_file import shown_names
from pdctl.proxy.settings import Settings
from pdctl.proxy.wire.errors import HttpError

_SIGNATURE_LENGTH = 32
_stretching = ThreadPoolExecutor(1)  # one key at a time, since each takes 16 MiB


class Caller:
    def __init__(self, key: str, name: str, shown: str, label: str, settings: Settings) -> None:
        self.shown = shown  # its name, or else its number; never a key
        self.label = label  # what the log says of it
        self.secret = b""  # empty until `prepare`
        self._salt = ""  # the last one
        self._salt_inputs: object = None
        self._key = key
        self._name = name
        self._settings = settings  # which a reload changes in place

    async def prepare(self) -> None:
        """Salts and ids show in engines' logs, so a slow hash makes each guess at a short key costly."""
        await asyncio.get_running_loop().run_in_executor(_stretching, self._stretch)

    @property
    def owner(self) -> str:
        """Whose its blocks on disk are: its own, or those of all who share its cache. After `prepare`."""
        return _sign(self._cache_secret, "owner")[:OWNER_DIGITS]

    @property
    def _cache_secret(self) -> bytes:
        sharing = self._settings.shared_cache or ()
        return json.dumps(sorted(sharing)).encode() if self._name and self._name in sharing else self.secret

    def claim(self, document: dict[str, Any], *, is_response: bool) -> None:
        """Makes every name by which an engine finds stored things this caller's own."""
        salt = document.get("cache_salt")
        if salt is not None and not (salt and type(salt) is str):
            raise HttpError(400, "`cache_salt` must be a string that is not empty.")
        if (inputs := (salt, self._settings.shared_cache)) != self._salt_inputs:  # signing is slow
            signature = _sign(self._cache_secret, f"salt {salt or ''}")
            self._salt_inputs, self._salt = inputs, owned_salt(self.owner, signature)
        document["cache_salt"] = self._salt
        if is_response:  # vLLM stores a response under its `request_id`
            document["request_id"] = document.get("request_id") or f"resp_{secrets.token_hex(8)}"
            self._own(document, "request_id")
            self._own(document, "previous_response_id")
        if type(messages := document.get("messages") or document.get("input")) is list:
            for message in messages:
                if type(message) is dict and type(parts := message.get("content")) is list:
                    for part in parts:
                        if type(part) is dict and "uuid" in part:
                            self._own(part, "uuid")  # vLLM's cache of images and sound trusts it

    def own_id(self, name: str) -> str:
        """The name with this caller's signature, unless it has that. Another's thus becomes unknown."""
        stem, signature = name[:-_SIGNATURE_LENGTH], name[-_SIGNATURE_LENGTH:]
        if hmac.compare_digest(signature.encode(), _sign(self.secret, f"id {stem}").encode()):
            return name
        return name + _sign(self.secret, f"id {name}")

    def _own(self, holder: dict[str, Any], field: str) -> None:
        if (name := holder.get(field)) and type(name) is str:
            holder[field] = self.own_id(name)

    def _stretch(self) -> None:
        self.secret = self.secret or hashlib.scrypt(self._key.encode(), salt=b"pdctl", n=2**14, r=8, p=1)


def callers_of(keys: dict[str, str], settings: Settings) -> dict[bytes, Caller]:
    """By key. A dict compares keys only if their 64-bit hashes agree, so its timing tells nothing of them."""
    callers = {}
    for key, shown in shown_names(keys).items():
        name = keys[key]
        quoted = json.dumps(shown, ensure_ascii=False) if set(shown) & set(' "=') else shown
        label = f" client={quoted}" if name or len(keys) > 1 else ""
        callers[key.encode()] = Caller(key, name, shown, label, settings)
    return callers


def _sign(secret: bytes, text: str) -> str:
    return hmac.digest(secret, text.encode(), "sha256").hex()[:_SIGNATURE_LENGTH]
