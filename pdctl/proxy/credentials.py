"""The API keys and the TLS certificate, read together so that they can be replaced together."""

import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from pdctl.errors import BadInputError
from pdctl.proxy.settings import Settings, read_keys, read_secret_file


@dataclass(frozen=True)
class Credentials:
    keys: dict[str, str] = field(default_factory=dict, repr=False)  # each with its name, which may be empty
    certificate: str = field(default="", repr=False)  # PEM: the chain, and its private key
    engine_key: str = field(default="", repr=False)  # what engines get in place of a client's key

    def changes_from(self, earlier: "Credentials") -> list[str]:
        changes = {
            "The API keys have changed": self.keys != earlier.keys,
            "The TLS certificate has changed": self.certificate != earlier.certificate,
        }
        return [line for line, is_true in changes.items() if is_true]


def read_credentials(settings: Settings) -> Credentials:
    """Raises unless they can be used."""
    keys, cert_file = read_keys(settings.api_key_file), settings.tls_cert_file
    if cert_file is None:
        return Credentials(keys)
    pem = _read_pem(cert_file, "certificate")
    pem += "\n" + _read_pem(settings.tls_key_file or cert_file, "private key")
    tls_context(pem)
    return Credentials(keys, pem)


def tls_context(pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        with _as_file(pem) as path:
            context.load_cert_chain(path, password=_refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise BadInputError(
                "the TLS key does not belong to the certificate",
                "Give the key that the certificate was made for, and put that certificate first in its file.",
            ) from None
        reason = (error.reason or "it is damaged").lower().replace("_", " ")
        raise BadInputError(
            f"the TLS certificate or its key cannot be used: {reason}",
            "Check them with `openssl x509 -in FILE` and `openssl pkey -in FILE`.",
        ) from None
    return context


def _read_pem(file: str, part: str) -> str:
    """Only the blocks of that kind, so one file may hold both."""
    text, kind = read_secret_file(file, f"the TLS {part} file"), part.upper()
    blocks = re.findall(rf"-----BEGIN [A-Z ]*{kind}-----.*?-----END [A-Z ]*{kind}-----", text, re.DOTALL)
    if not blocks:
        raise BadInputError(
            f"{file} holds no {part} in PEM form",
            f"Name a file with a `BEGIN {kind}` line. `openssl` converts DER and PKCS#12 files.",
        )
    return "\n".join(blocks)


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """`ssl` reads only files. On Linux this one is in memory, and needs no writable folder."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("tls"), "wb", buffering=0) as file:
            file.write(text.encode())
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "tls.pem")).write_bytes(text.encode())
            yield str(path)


def _refuse_passphrase() -> NoReturn:
    raise BadInputError("the TLS key has a passphrase", "Remove it: openssl pkey -in KEY -out NEW_KEY")
